#include "backends/cuda/projection/gemm.cuh"

namespace lockstep::cuda {

GemmKernel narrow_gemm(int tokens, int fixed_columns) {
  if (fixed_columns == 5120) return find_gemm<8, 16, 5120>(tokens);
  if (fixed_columns == 6144) return find_gemm<8, 16, 6144>(tokens);
  if (fixed_columns == 17408) return find_gemm<8, 16, 17408>(tokens);
  return find_gemm<8, 16>(tokens);
}

}  // namespace lockstep::cuda
