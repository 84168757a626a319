// What the host knows of the GEMM: its arguments, and where to find a kernel for each token count.
#pragma once

#include "backends/cuda/projection/packed_matrix.cuh"
#include "backends/cuda/rotation/rotation.cuh"

namespace lockstep::cuda {

// Eight warps multiply, one requests the copies, and one finds the tokens' scales.
inline constexpr int kGemmThreads = kTileThreads + 2 * kWarpSize;
inline constexpr int kMostGemmTokens = 128;
// Up to here two blocks fit on a multiprocessor, so the next kernel's block fills its ring while
// this one works.
inline constexpr int kMostPairedTokens = 64;
// Up to here the GEMM rotates the operand that it fills. One block would take longer over more rows
// than a kernel that spreads them over the card.
inline constexpr int kMostRotatedTokens = 32;

// What becomes of the product. It is chosen at run time, so that all kinds share one main loop.
struct Epilogue {
  enum class Kind {
    kStore,     // rows = product + per_output
    kGated,     // operand = swiglu of the product's neighbouring outputs
    kResidual,  // rows += product, and operand = per_output x rows, normed. The width is even
  };

  Kind kind;
  const float* per_output;  // or null, for zeros
  RowsView rows;
  OperandView operand;

  __device__ int tiles_to_a_span() const {
    return (kind == Kind::kGated ? 2 : 1) * Rotation::kSpan / kTileRows;
  }
};

// Weights of the GEMM that comes next, which a block asks L2 for after the last of its own. The
// memory would otherwise rest until that kernel has begun to empty its rings.
struct Upcoming {
  const char* const* runs;  // where each of its blocks' weights start, and the last one's end
  int blocks;
  int skipped, bytes;  // of each run
};

struct Gemm {
  PackedView weights;
  OperandView x;
  const int* live;
  int first_token;
  uint4* partials;
  int shared_bytes;
  Epilogue epilogue;
  Rotation rotation;  // of the epilogue's operand
  Upcoming upcoming;
};

using GemmKernel = void (*)(Gemm);

// `tokens` is a multiple of 8. Each range has a file of its own, so that they compile side by side.
GemmKernel narrow_gemm(int tokens, int fixed_columns, bool rotates);  // to 16; zero columns is any
GemmKernel medium_gemm(int tokens);                                   // to kMostPairedTokens
GemmKernel wide_gemm(int tokens);                                     // to kMostGemmTokens

}  // namespace lockstep::cuda
