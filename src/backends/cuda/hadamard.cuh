// The transform of formats/hadamard.h by one warp, with the same bits.
#pragma once

#include "backends/cuda/ptx.cuh"
#include "formats/hadamard.h"

namespace lockstep::cuda {

// x = R x, where lane l has values l, 32 + l, and so on.
__device__ inline void rotate_in_warp(float (&x)[hadamard::kSize / kWarpSize]) {
  constexpr int kCount = hadamard::kSize / kWarpSize;
  constexpr hadamard::Signs kInput = hadamard::kInputSigns;
  constexpr hadamard::Signs kOutput = hadamard::kOutputSigns;
  const int lane = threadIdx.x % kWarpSize;
  const auto with_sign = [&](float value, uint32_t signs) {
    return (signs >> lane & 1) != 0 ? value : -value;
  };
#pragma unroll
  for (int i = 0; i < kCount; ++i) x[i] = with_sign(x[i], kInput.words[i]);
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const float sign = (lane & distance) == 0 ? 1 : -1;
#pragma unroll
    for (float& value : x) {
      value = __fmaf_rn(value, sign, __shfl_xor_sync(kWholeWarp, value, distance));
    }
  }
#pragma unroll
  for (int distance = 1; distance < kCount; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if ((i & distance) != 0) continue;
      const float difference = __fsub_rn(x[i], x[i | distance]);
      x[i] = __fadd_rn(x[i], x[i | distance]);
      x[i | distance] = difference;
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    x[i] = __fmul_rn(with_sign(x[i], kOutput.words[i]), hadamard::kFactor);
  }
}

}  // namespace lockstep::cuda
