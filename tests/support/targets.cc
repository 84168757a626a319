#include "support/targets.h"

#include "backends/cpu/device.h"
#include "backends/cuda/device.h"

namespace lockstep::testing {

std::vector<Target> targets() {
  return {{"cpu", false, false},
          {"cpu_portable", false, true},
          {"cuda", true, false},
          {"cuda_portable", true, true}};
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
  return open(options);
}

}  // namespace lockstep::testing
