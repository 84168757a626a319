// The end of a tile of the 8-bit GEMM. A quad holds all of a token's outputs, so sums of squares
// and the scales of the next operand's bytes take two shuffles, and no shared memory.
#pragma once

#include "backends/cuda/hopper.cuh"
#include "backends/cuda/projection/byte_weights.cuh"
#include "backends/cuda/projection/gemm_arguments.cuh"
#include "backends/cuda/projection/prefill_schedule.cuh"
#include "backends/cuda/projection/swiglu.cuh"

namespace lockstep::cuda {

struct ByteGemm {
  PackedView weights;
  ByteSlab slab;
  // With the roles swapped: its tiles are of tokens, and its tokens are the slab's tiles.
  TileSchedule schedule;
  ByteView x;
  int groups;  // of x
  int tokens;
  Epilogue epilogue;
  ByteView out;       // of the epilogue's operand, or null
  Rotation rotation;  // of a residual's operand
};

// A thread's sums over one tile of weights. Number 4j + 2r + c belongs to its token r, and to the
// tile's row 8j + 2t + c, where t is its place in the quad.
using ByteSums = float[kTileRows / 2];

class ByteFinisher {
 public:
  // The thread's tokens are `token` and `token` + 8 of the prompt rows.
  __device__ ByteFinisher(const ByteGemm& gemm, int token) : gemm_(gemm), token_(token) {}

  // Of the tiles `tile` and `tile` + 1. The second may lie past the slab's end.
  __device__ void finish(ByteSums (&sums)[2], int tile) const {
    const Epilogue::Kind kind = gemm_.epilogue.kind;
    rescale(sums[0], tile);
    rescale(sums[1], tile + 1);
    if (kind == Epilogue::Kind::kGated) return gate(sums, tile / 2);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (tile + i == gemm_.slab.end_tile) return;
      if (kind == Epilogue::Kind::kStore) {
        store(sums[i], tile + i);
      } else {
        add_and_norm(sums[i], tile + i);
      }
    }
  }

  // After finish(). Two tiles of a residual are a span, and a thread reads only what it stored.
  __device__ void rotate(int tile) const {
    const int first_row = row(0) - threadIdx.x % kWarpSize / 4;
#pragma unroll 1
    for (int r = 0; r < 2; ++r) {
      RotatedSpan<4>(gemm_.rotation, gemm_.epilogue.operand, tile / 2, first_row + 8 * r,
                     gemm_.x.first_row + gemm_.tokens)
          .store_bytes();
    }
  }

 private:
  static constexpr int kPairs = kTileRows / 8;

  __device__ static int own_column() { return threadIdx.x % 4 * 2; }
  __device__ bool is_real(int r) const { return token_ + 8 * r < gemm_.tokens; }
  __device__ int row(int r) const { return gemm_.x.first_row + token_ + 8 * r; }
  __device__ float2* in_rows(int r, int output, int j) const {
    return reinterpret_cast<float2*>(gemm_.epilogue.rows.row(row(r)) + output + 8 * j);
  }

  __device__ void rescale(ByteSums& sums, int tile) const {
    const float tokens[2] = {gemm_.slab.token_scales[token_], gemm_.slab.token_scales[token_ + 8]};
    const auto* rows = reinterpret_cast<const float2*>(gemm_.slab.scales(tile) + own_column());
#pragma unroll
    for (int j = 0; j < kPairs; ++j) {
      const float2 pair = rows[4 * j];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[4 * j + i] = __fmul_rn(sums[4 * j + i] * (i % 2 ? pair.y : pair.x), tokens[i / 2]);
      }
    }
  }

  __device__ void store(ByteSums& sums, int tile) const {
    const Segment& segment = gemm_.weights.segment_of(tile);
    const int in_segment = (tile - segment.first_tile) * kTileRows + own_column();
    const int output = segment.first_output + in_segment;
    const int left = segment.outputs - in_segment;
    if (const float* bias = gemm_.epilogue.per_output) {
#pragma unroll
      for (int i = 0; i < 4 * kPairs; ++i) {
        const int column = i / 4 * 8 + i % 2;
        sums[i] += column < left ? bias[output + column] : 0;
      }
    }
    const bool paired = (gemm_.epilogue.rows.width | segment.first_output | left) % 2 == 0;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int real = is_real(r) ? left : 0;
      if (paired) {
#pragma unroll
        for (int j = 0; j < kPairs; ++j) {
          store_if(8 * j < real, in_rows(r, output, j),
                   {sums[4 * j + 2 * r], sums[4 * j + 2 * r + 1]});
        }
      } else {
#pragma unroll
        for (int i = 0; i < 2 * kPairs; ++i) {
          const int column = i / 2 * 8 + i % 2;
          store_if(column < real, gemm_.epilogue.rows.row(row(r)) + output + column,
                   sums[i / 2 * 4 + 2 * r + i % 2]);
        }
      }
    }
  }

  // Two tiles of gates and ups make one group. ByteWeights::convert() has ordered their rows.
  __device__ void gate(const ByteSums (&sums)[2], int group) const {
    const int left = gemm_.epilogue.operand.width - group * kTileRows - own_column();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      GroupShare share;
#pragma unroll
      for (int j = 0; j < kPairs; ++j) {
        const float* from = sums[j / 8] + j % 8 * 8 + 2 * r;
        share[j] = {OperandView::narrow(8 * j < left ? swiglu(from[0], from[1]) : 0),
                    OperandView::narrow(8 * j + 1 < left ? swiglu(from[4], from[5]) : 0)};
      }
      store_operand(r, group, share);
    }
  }

  // Loads go out together, before the first store. A residual's matrix is one segment.
  __device__ void add_and_norm(ByteSums& sums, int tile) const {
    const int output = tile * kTileRows + own_column();
    const int left = gemm_.epilogue.rows.width - output;
    const int real[2] = {is_real(0) ? left : 0, is_real(1) ? left : 0};
    float2 pairs[2 * kPairs];
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      pairs[i] = load_or_zero(i / 2 * 8 < real[i % 2], in_rows(i % 2, output, i / 2));
    }
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      // Padding stays zero, even beside NaN.
      if (i / 2 * 8 < left) pairs[i] = {pairs[i].x + sums[2 * i], pairs[i].y + sums[2 * i + 1]};
    }
    float2 gains[kPairs];
#pragma unroll
    for (int j = 0; j < kPairs; ++j) {
      gains[j] =
          load_or_zero(8 * j < left,
                       reinterpret_cast<const float2*>(gemm_.epilogue.per_output + output) + 4 * j);
    }

    const OperandView& normed = gemm_.epilogue.operand;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      GroupShare share;
      float squares = 0;
#pragma unroll
      for (int j = 0; j < kPairs; ++j) {
        const float2 sum = pairs[2 * j + r];
        store_if(8 * j < real[r], in_rows(r, output, j), sum);
        share[j] = {OperandView::narrow(sum.x * gains[j].x),
                    OperandView::narrow(sum.y * gains[j].y)};
        squares = fmaf(sum.y, sum.y, fmaf(sum.x, sum.x, squares));
      }
      squares += __shfl_xor_sync(kWholeWarp, squares, 1);
      squares += __shfl_xor_sync(kWholeWarp, squares, 2);
      store_if(is_real(r) && own_column() == 0,
               normed.squares + tile * normed.row_capacity + row(r), squares);
      store_operand(r, tile, share);
    }
  }

  __device__ void store_operand(int r, int group, const GroupShare& share) const {
    if (is_real(r)) gemm_.epilogue.operand.store_group(row(r), group, share);
    gemm_.out.store_group(row(r), group, share, is_real(r) && gemm_.out);
  }

  const ByteGemm& gemm_;
  int token_;
};

}  // namespace lockstep::cuda
