// What can be learnt about the GPU only by running something on it.
#pragma once

#include "backends/cuda/routes.h"

namespace lockstep::cuda {

// Fails if the driver cannot run this build's kernels.
Card probe_card();

// The bytes that one large kernel reads in a second.
double measure_read_bandwidth(const Card& card);

}  // namespace lockstep::cuda
