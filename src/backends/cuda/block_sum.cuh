#pragma once

namespace lockstep::cuda {

inline constexpr int kAdders = 32;

// The block's threads are a multiple of kAdders. A barrier must stand between two calls.
template <int kMostThreads>
__device__ float block_sum(float value) {
  __shared__ float values[kMostThreads];
  values[threadIdx.x] = value;
  __syncthreads();
  if (threadIdx.x < kAdders) {
    for (int i = threadIdx.x + kAdders; i < blockDim.x; i += kAdders) value += values[i];
    values[threadIdx.x] = value;
  }
  __syncthreads();
  float sum = 0;
  for (int i = 0; i < kAdders; ++i) sum += values[i];
  return sum;
}

}  // namespace lockstep::cuda
