#include "backends/cuda/projection/gemm.cuh"

namespace lockstep::cuda {

GemmKernel medium_gemm(int tokens) { return find_gemm<24, kMostPairedTokens>(tokens); }

}  // namespace lockstep::cuda
