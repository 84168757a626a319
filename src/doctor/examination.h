#pragma once

#include <span>
#include <vector>

#include "doctor/checks.h"

namespace lockstep::doctor {

// Runs every check in a child process, and goes on in a new one after each failure, since a kernel
// that faults leaves CUDA unusable in its process. One that crashes or hangs fails alone too. The
// caller must have no other thread, and must not have used CUDA yet.
std::vector<Finding> examine(const Subject& subject);

// The findings for the portable kernels and for a device's routes, in its order. A route that has
// no check fails.
std::vector<Finding> findings_for(std::span<const RouteInfo> routes,
                                  std::span<const Finding> findings);

}  // namespace lockstep::doctor
