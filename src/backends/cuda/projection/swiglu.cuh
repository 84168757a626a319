#pragma once

namespace lockstep::cuda {

__device__ inline float swiglu(float gate, float up) {
  return __fdividef(gate, __fadd_rn(1, __expf(-gate))) * up;
}

}  // namespace lockstep::cuda
