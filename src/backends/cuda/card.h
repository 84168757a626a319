// What can be learnt about the GPU only by running something on it.
#pragma once

#include "backends/cuda/routes.h"

namespace lockstep::cuda {

// The shared memory that a block may take: in a portable kernel, in one for sm_80, where sm_86,
// sm_89 and sm_120 give no more, and in one for sm_90a.
inline constexpr int kPortableSharedBytes = 48 << 10;
inline constexpr int kAmpereSharedBytes = 99 << 10;
inline constexpr int kHopperSharedBytes = 227 << 10;

// Fails if the driver cannot run this build's kernels.
Card probe_card();

// The bytes that one large kernel reads in a second.
double measure_read_bandwidth(const Card& card);

}  // namespace lockstep::cuda
