// Programmatic dependent launch. Both calls do nothing before sm_90, or with the route turned off.
//
// Data that an earlier kernel of the step writes must never be read through __ldg or a
// `const __restrict__` pointer: the compiler may hoist such a load above the wait.
#pragma once

namespace lockstep::cuda {

// Once every block has said so, the next kernel may start, and work up to its own wait.
__device__ inline void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Returns when the previous kernel has ended, and so every one before it.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

}  // namespace lockstep::cuda
