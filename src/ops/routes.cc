#include "ops/routes.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"

namespace lockstep {

void check_route_names(const DeviceOptions& options, std::span<const std::string_view> known) {
  for (const std::string& name : options.routes_off) {
    if (std::ranges::find(known, name) == known.end()) {
      fail("this device has no route '{}' to turn off; it has {}", name, fmt::join(known, ", "));
    }
  }
}

bool turned_off(const DeviceOptions& options, std::string_view route) {
  return std::ranges::find(options.routes_off, route) != options.routes_off.end();
}

}  // namespace lockstep
