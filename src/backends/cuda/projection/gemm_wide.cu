#include "backends/cuda/projection/gemm.cuh"

namespace lockstep::cuda {

GemmKernel wide_gemm(int tokens) {
  return find_gemm<kMostPairedTokens + 8, kMostGemmTokens>(tokens);
}

}  // namespace lockstep::cuda
