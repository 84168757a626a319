#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "hub/environment.h"

namespace lockstep::hub {

struct Request {
  std::string path;     // Below the endpoint, already escaped.
  std::string subject;  // What is asked for, to name it in a failure.
  uint64_t offset = 0;  // The first byte wanted.
  // Gets the body of a successful answer piece by piece, each with its offset in the whole. That
  // starts at 0 if the server ignores `offset`. It may throw.
  std::function<void(uint64_t, std::string_view)> on_bytes;
  // Called at least once a second, also while nothing arrives. It may throw.
  std::function<void()> on_wait;
};

// Follows redirects, and sends the token to the endpoint's own host and port alone. Returns the
// Link header. Throws Unreachable if the network or the server is at fault, else Error.
std::string get(const Environment& environment, const Request& request);

// Percent-escapes a path, and keeps its slashes.
std::string escape_path(std::string_view path);

}  // namespace lockstep::hub
