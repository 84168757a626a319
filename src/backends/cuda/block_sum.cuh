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
#pragma unroll
    for (int first = kAdders; first < kMostThreads; first += kAdders) {
      value += first < blockDim.x ? values[first + threadIdx.x] : 0;
    }
    values[threadIdx.x] = value;
  }
  __syncthreads();
  float sum = 0;
  for (int i = 0; i < kAdders; ++i) sum += values[i];
  return sum;
}

}  // namespace lockstep::cuda
