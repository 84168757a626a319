#pragma once

#include <memory>

#include "ops/backend.h"

namespace lockstep::cpu {

std::unique_ptr<Device> open_device(const DeviceOptions& options);

}  // namespace lockstep::cpu
