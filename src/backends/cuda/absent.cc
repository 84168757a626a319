// Stands in for the back end in a build without CUDA.
#include "backends/cuda/device.h"
#include "backends/cuda/installation.h"
#include "base/error.h"

namespace lockstep::cuda {

std::optional<std::string> why_unavailable() { return "this build has no CUDA back end"; }

Installation survey() { return {.obstacle = why_unavailable()}; }

std::unique_ptr<Device> open_device(const DeviceOptions& /*options*/) {
  fail("cannot use CUDA: {}", *why_unavailable());
}

}  // namespace lockstep::cuda
