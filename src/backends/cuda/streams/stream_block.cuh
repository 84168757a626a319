// For kernels in which a block takes one stream (x) of one row (y), and a thread four neighbouring
// values at a time.
#pragma once

#include <algorithm>

#include "backends/cuda/block_sum.cuh"
#include "backends/cuda/context.h"
#include "ops/hyper_connection.h"

namespace lockstep::cuda::streams {

inline constexpr int kMostStreamThreads = 1024;

inline Grid stream_grid(const Context& context, const StreamShape& shape) {
  return {dim3(shape.count, context.bounds().rows),
          dim3(std::min(kMostStreamThreads, round_up(shape.width / 4, kAdders)))};
}

struct alignas(16) Four {
  float at[4];
};

__device__ inline const Four& four(const float* values) {
  return *reinterpret_cast<const Four*>(values);
}
__device__ inline Four& four(float* values) { return *reinterpret_cast<Four*>(values); }

// x sigmoid(gate); with x for the gate, silu(x).
__device__ inline float gated(float x, float gate) {
  return __fdividef(x, __fadd_rn(1, __expf(-gate)));
}

}  // namespace lockstep::cuda::streams
