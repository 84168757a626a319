#include "support/targets.h"

#include "backends/cpu/device.h"
#include "backends/cuda/device.h"

namespace lockstep::testing {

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
  return open(options);
}

}  // namespace lockstep::testing
