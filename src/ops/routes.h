#pragma once

#include <span>
#include <string_view>

#include "ops/backend.h"

namespace lockstep {

// Fails, listing the `known` names, if the options turn off a route that is not among them.
void check_route_names(const DeviceOptions& options, std::span<const std::string_view> known);

bool turned_off(const DeviceOptions& options, std::string_view route);

}  // namespace lockstep
