// The end of a tile of the GEMM. It lies on the path from one kernel to the next, with most of the
// card idle, so every address is one base and a constant, and loads go out together.
#pragma once

#include "backends/cuda/projection/gemm_arguments.cuh"
#include "backends/cuda/projection/gemm_pipeline.cuh"
#include "backends/cuda/projection/swiglu.cuh"

namespace lockstep::cuda {

struct TileShare {
  int tile;
  int output;       // of the first of the thread's two rows of W
  int end_output;   // rows from here on are padding
  int first_token;  // of the launch
  int live;         // tokens from here on are padding
};

__device__ inline TileShare share_of(const Segment& segment, int tile, int first_token, int live) {
  const int row = threadIdx.x / 4 * 2;
  return {tile, segment.first_output + (tile - segment.first_tile) * kTileRows + row,
          segment.first_output + segment.outputs, first_token, live};
}

// Undoes the gains of the thread's two rows and the operand's scale.
template <int N>
__device__ inline void scale_sums(Sums<N>& sums, float2 row_scales, const float* token_scales) {
#pragma unroll
  for (int i = 0; i < N / 2; ++i) {
    const float token_scale = token_scales[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2];
    sums[i] = __fmul_rn(sums[i] * (i & 2 ? row_scales.y : row_scales.x), token_scale);
  }
}

// A thread finishes two neighbouring outputs of N / 4 tokens: two of every eight.
template <int N>
class TileFinisher {
 public:
  // Starts the loads that there are registers for while the partial sums arrive.
  __device__ TileFinisher(const Epilogue& epilogue, const TileShare& share)
      : epilogue_(epilogue),
        share_(share),
        token_(share.first_token + threadIdx.x % 4 * 2),
        per_output_{load_per_output(share.output), load_per_output(share.output + 1)} {
    if (kLoadsEarly && epilogue.kind == Epilogue::Kind::kResidual) load_residual();
  }

  // `stage` is one that the block has read but not yet released.
  __device__ void finish(const Sums<N>& values, char* stage) {
    if (epilogue_.kind == Epilogue::Kind::kStore) return store(values);
    if (epilogue_.kind == Epilogue::Kind::kGated) return gate(values);
    if (!kLoadsEarly) load_residual();
    add_and_norm(values, reinterpret_cast<uint32_t*>(stage),
                 reinterpret_cast<float*>(stage + kInputBytes<N>));
  }

 private:
  static constexpr int kTokens = N / 4;
  static constexpr bool kLoadsEarly = N <= 32;
  static_assert(kTileRows == OperandView::kGroup, "a tile is one group of a normed operand");

  __device__ static constexpr int token_offset(int i) { return i / 2 * 8 + i % 2; }
  __device__ static float2 pair(const Sums<N>& values, int i) {
    return {values[i / 2 * 4 + i % 2], values[i / 2 * 4 + i % 2 + 2]};
  }
  // The threads of neighbouring quads trade, so that the even one keeps the first of each two
  // tokens and the odd one the second.
  __device__ static int kept_token() { return threadIdx.x / 4 % 2; }

  // Of how many tokens, counted from the thread's first, this output is real.
  __device__ int real_tokens(int output) const {
    return output < share_.end_output ? share_.live - token_ : 0;
  }
  __device__ float2* in_rows(int i) const { return in_rows(i, epilogue_.rows.width); }
  __device__ float2* in_rows(int i, unsigned width) const {
    auto* first = reinterpret_cast<char*>(epilogue_.rows.row(token_) + share_.output);
    return reinterpret_cast<float2*>(first + size_t{4} * token_offset(i) * width);
  }
  __device__ float load_per_output(int output) const {
    return epilogue_.per_output && output < share_.end_output ? epilogue_.per_output[output] : 0;
  }

  __device__ void store(const Sums<N>& values) const {
    const int real = real_tokens(share_.output), real_second = real_tokens(share_.output + 1);
    const bool paired = (epilogue_.rows.width | share_.output) % 2 == 0 && real == real_second;
    const auto result = [&](int i) {
      return float2{pair(values, i).x + per_output_.x, pair(values, i).y + per_output_.y};
    };
    if (__all_sync(kWholeWarp, paired)) {
#pragma unroll
      for (int i = 0; i < kTokens; ++i) store_if(token_offset(i) < real, in_rows(i), result(i));
      return;
    }
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      auto* to = reinterpret_cast<float*>(in_rows(i));
      store_if(token_offset(i) < real, to, result(i).x);
      store_if(token_offset(i) < real_second, to + 1, result(i).y);
    }
  }

  // The two outputs are the gate and the up of one column. Padding gets zeros, which cost the next
  // product the least power.
  __device__ void gate(const Sums<N>& values) const {
    const OperandView& out = epilogue_.operand;
    const int real = real_tokens(share_.output);
    const auto result = [&](int i) {
      const float value = swiglu(pair(values, i).x, pair(values, i).y);
      return out.narrow(token_offset(i) < real ? value : 0);
    };
    half* to = out.data + out.offset(token_ + kept_token(), out.place_of(share_.output / 4 * 2));
    const uint32_t selectors = kept_token() == 0 ? 0x5410 : 0x3276;
#pragma unroll
    for (int i = 0; i < kTokens; i += 2) {
      const uint32_t own = as_bits({result(i), result(i + 1)});
      *reinterpret_cast<uint32_t*>(to + token_offset(i) * out.kGroup) =
          permute(own, __shfl_xor_sync(kWholeWarp, own, 4), selectors);
    }
  }

  __device__ void load_residual() {
    const int real = real_tokens(share_.output);
#pragma unroll
    for (int i = 0; i < kTokens; ++i)
      residual_[i] = load_or_zero(token_offset(i) < real, in_rows(i));
  }

  // Sixteen bytes of the operand come from four warps, so they meet in shared memory. `words` is
  // [eight][warp][quad][token of the eight], and `squares` is [warp][token].
  __device__ void add_and_norm(const Sums<N>& values, uint32_t* words, float* squares) const {
    const int real = real_tokens(share_.output);
    const int lane = threadIdx.x % kWarpSize;
    // The addresses are found again: kept since the loads, they would make registers spill.
    const unsigned width =
        kLoadsEarly ? epilogue_.rows.width : __shfl_sync(kWholeWarp, epilogue_.rows.width, 0);
    sync_first_threads<kTileThreads>();  // no warp reads the stage any more
#pragma unroll
    for (int eight = 0; eight < N / 8; ++eight) {
      uint32_t normed[2];
      float square[2];
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const int i = 2 * eight + c;
        const bool is_real = token_offset(i) < real;
        const float2 added = is_real ? pair(values, i) : float2{};  // padding stays zero
        const float2 sum{residual_[i].x + added.x, residual_[i].y + added.y};
        store_if(is_real, in_rows(i, width), sum);
        normed[c] = as_bits({OperandView::narrow(sum.x * per_output_.x),
                             OperandView::narrow(sum.y * per_output_.y)});
        square[c] = fmaf(sum.x, sum.x, sum.y * sum.y);
      }
      reinterpret_cast<uint2*>(words)[eight * kTileThreads + threadIdx.x] = {normed[0], normed[1]};
      float total = kept_token() == 0 ? square[0] : square[1];
      total += __shfl_xor_sync(kWholeWarp, kept_token() == 0 ? square[1] : square[0], 4);
      total += __shfl_xor_sync(kWholeWarp, total, 8);
      total += __shfl_xor_sync(kWholeWarp, total, 16);
      if (lane < 8) {
        squares[threadIdx.x / kWarpSize * N + 8 * eight + lane % 4 * 2 + kept_token()] = total;
      }
    }
    sync_first_threads<kTileThreads>();
    write_normed(words, squares);
  }

  __device__ void write_normed(const uint32_t* words, const float* squares) const {
    constexpr int kVectors = 128;  // in eight tokens
    const OperandView& out = epilogue_.operand;
    auto* to = reinterpret_cast<uint4*>(out.data +
                                        out.offset(share_.first_token, share_.tile * kTileRows)) +
               threadIdx.x;
    const uint32_t* own = words + threadIdx.x / kVectors * 4 * kVectors + threadIdx.x % kVectors;
#pragma unroll
    for (int first = 0; first < N / 8 * kVectors; first += kTileThreads) {
      if (first + kVectors == N / 8 * kVectors && threadIdx.x >= kVectors) break;
      const uint32_t* from = own + 4 * first;
      to[first] = {from[0], from[kVectors], from[2 * kVectors], from[3 * kVectors]};
    }
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kTileWarps; ++warp) total += squares[warp * N + threadIdx.x];
    store_if(threadIdx.x < N,
             out.squares + share_.tile * out.row_capacity + share_.first_token + threadIdx.x,
             total);
  }

  const Epilogue& epilogue_;
  TileShare share_;
  int token_;  // the thread's first
  float2 per_output_;
  float2 residual_[kTokens] = {};
};

}  // namespace lockstep::cuda
