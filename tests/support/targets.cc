#include "support/targets.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <string_view>

#include "backends/cpu/device.h"
#include "backends/cuda/device.h"
#include "base/error.h"
#include "support/cards.h"

namespace lockstep::testing {
namespace {

// Zero if the variable is unset or empty.
int number_in(const char* variable) {
  const char* found = std::getenv(variable);
  const std::string_view text = found != nullptr ? found : "";
  if (text.empty()) return 0;
  int number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc{} || end != text.end()) {
    fail("{} must be a whole number, not '{}'", variable, text);
  }
  return number;
}

}  // namespace

DeviceOptions as_test_card(DeviceOptions options) {
  if (options.multiprocessors == 0) options.multiprocessors = number_in("TEST_MULTIPROCESSORS");
  if (options.shared_bytes == 0) options.shared_bytes = number_in("TEST_SHARED_BYTES");
  return options;
}

bool has_route(const Device& device, std::string_view name) {
  return std::ranges::any_of(
      device.routes(), [&](const RouteInfo& route) { return route.name == name && route.usable; });
}

std::vector<Target> targets() {
  return {{.name = "cpu"},
          {.name = "cpu_portable", .portable = true},
          {.name = "cuda", .cuda = true},
          {.name = "cuda_ampere", .cuda = true, .ampere = true},
          {.name = "cuda_portable", .cuda = true, .portable = true}};
}

void DeviceTest::SetUp() {
  if (GetParam().cuda) {
    if (const auto reason = cuda::why_unavailable()) GTEST_SKIP() << *reason;
  }
  device_ = open_device({});
}

std::unique_ptr<Device> DeviceTest::open_device(DeviceOptions options) {
  const auto open = GetParam().cuda ? cuda::open_device : cpu::open_device;
  if (GetParam().portable) {
    for (const RouteInfo& route : open({})->routes()) options.routes_off.push_back(route.name);
  }
  if (GetParam().ampere) {
    options.routes_off.insert(
        options.routes_off.end(),
        {"tensor-gemm", "fixed-k-gemm", "prefill-gemm", "byte-gemm", "flash-attention", "overlap"});
  }
  return open(as_test_card(options));
}

}  // namespace lockstep::testing
