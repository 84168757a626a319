#include "backends/cuda/projection/gemm.cuh"

namespace lockstep::cuda {
namespace {

// Even a rotation that is skipped costs a launch this short some of its time.
template <int kColumns>
GemmKernel fixed_gemm(int tokens, bool rotates) {
  return rotates ? find_gemm<8, 16, kColumns>(tokens) : find_gemm<8, 16, kColumns, false>(tokens);
}

}  // namespace

GemmKernel narrow_gemm(int tokens, int fixed_columns, bool rotates) {
  if (fixed_columns == 5120) return fixed_gemm<5120>(tokens, rotates);
  if (fixed_columns == 6144) return fixed_gemm<6144>(tokens, rotates);
  if (fixed_columns == 17408) return fixed_gemm<17408>(tokens, rotates);
  return find_gemm<8, 16>(tokens);
}

}  // namespace lockstep::cuda
