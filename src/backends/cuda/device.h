#pragma once

#include <memory>
#include <optional>
#include <string>

#include "ops/backend.h"

namespace lockstep::cuda {

// Why no GPU can be used (this build, the driver, the card), or nothing if one can.
std::optional<std::string> why_unavailable();

// The first visible GPU.
std::unique_ptr<Device> open_device(const DeviceOptions& options);

}  // namespace lockstep::cuda
