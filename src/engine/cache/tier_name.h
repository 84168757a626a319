#pragma once

#include <array>

#include "engine/request.h"

namespace lockstep {

// As reports and metrics give it.
constexpr const char* tier_name(CacheTier tier) {
  return std::array{"device", "host", "disk"}[static_cast<size_t>(tier)];
}

}  // namespace lockstep
