// What to do about it. Each piece of advice is one line.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "backends/cuda/installation.h"
#include "doctor/checks.h"

namespace lockstep::doctor {

// "12.4" for 12040.
std::string version_name(int cuda_version);

// Whether a GPU goes to waste: there is one, or a driver for one, that this build cannot use.
bool wastes_gpu(const cuda::Installation& installation);

// How to come by a usable GPU, or by kernels that are made for it. Nothing if all is well.
std::optional<std::string> gpu_advice(const cuda::Installation& installation);

// Nothing if no check failed. `routes_off` are turned off already, and should stay so.
std::optional<std::string> route_advice(std::span<const Finding> findings,
                                        std::vector<std::string> routes_off, bool on_gpu);

}  // namespace lockstep::doctor
