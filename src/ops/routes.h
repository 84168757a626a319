#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

struct DeviceOptions {
  int threads = 0;                      // zero is every core
  std::vector<std::string> routes_off;  // a name that the device does not know is an error
  // Bits of the activations that a prompt's rows bring to a projection: 16, or 8 where a route has
  // them.
  int prefill_activations = 16;
  std::string attention_sidecar;  // the path of a library, or empty
  // For tests: a GPU is used as if it had no more than these. Zero is all that it has.
  int multiprocessors = 0;
  int shared_bytes = 0;  // of one block
};

// A tuned way to run some ops, which DeviceOptions::routes_off can refuse.
struct RouteInfo {
  std::string name;
  std::string summary;
  bool usable = false;  // on this device, with these options
};

// Fails, listing the `known` names, if the options turn off a route that is not among them.
void check_route_names(const DeviceOptions& options, std::span<const std::string_view> known);

bool turned_off(const DeviceOptions& options, std::string_view route);

}  // namespace lockstep
