// A check for each route: the same ops and inputs with the route, and without it.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ops/backend.h"

namespace lockstep::doctor {

// The name of the check of the kernels that need no route. On a GPU they meet the CPU's.
inline constexpr std::string_view kPortable = "portable";

struct Finding {
  enum class Result {
    kPassed,
    kFailed,
    kUnused,  // the device lacks it, it is turned off, or so is a route that it needs
  };

  std::string route;
  Result result = Result::kUnused;
  // Of the worst row, relative to its length. Absent unless there were results to compare.
  std::optional<double> difference;
  double tolerance = 0;  // zero asks for equal bits
  std::string detail;
};

// The device to examine, which is opened anew for each set of routes.
struct Subject {
  std::function<std::unique_ptr<Device>(const DeviceOptions&)> open;
  DeviceOptions options;
};

// Of every kind of device, in the order in which they must be checked.
std::vector<std::string_view> checked_routes();

// `earlier` has the findings for the routes before this one. Whatever is thrown becomes a failure.
Finding check_route(const Subject& subject, std::string_view route,
                    std::span<const Finding> earlier);

}  // namespace lockstep::doctor
