// The end of a tile of a prefill GEMM. The warps that multiply leave their totals in shared memory
// and go on, and a warp group of its own finishes them, with the arithmetic of TileFinisher.
#pragma once

#include "backends/cuda/hopper.cuh"
#include "backends/cuda/projection/gemm_arguments.cuh"
#include "backends/cuda/projection/prefill_schedule.cuh"
#include "backends/cuda/projection/swiglu.cuh"

namespace lockstep::cuda {

// A tile's totals for N tokens. Each thread keeps a `parity`, at first zero, that these calls turn.
template <int N>
class TileTotals {
 public:
  __device__ void init() {
    full_.init(kTileThreads);
    empty_.init(kGroupThreads);
  }

  // From the registers of the tile's threads.
  __device__ void put(int& parity, const float (&totals)[N / 2]) {
    empty_.wait(parity ^= 1);
    float* first = values_ + place(threadIdx.x % 4 * 2, threadIdx.x / 4 * 2);
#pragma unroll
    for (int i = 0; i < N / 4; ++i) {
      *reinterpret_cast<float2*>(first + (i / 2 * 8 + i % 2) * kTileRows) = {
          totals[i / 2 * 4 + i % 2], totals[i / 2 * 4 + i % 2 + 2]};
    }
    full_.arrive();
  }

  __device__ void acquire(int& parity) {
    full_.wait(parity);
    parity ^= 1;
  }
  // A Vector of neighbouring rows, at most four.
  template <class Vector>
  __device__ Vector at(int eight, int token, int row) const {
    return *reinterpret_cast<const Vector*>(values_ + 8 * eight * kTileRows + place(token, row));
  }
  __device__ void release() { empty_.arrive(); }

 private:
  // For a token below eight. The threads of a quad write to different banks.
  __device__ static int place(int token, int row) {
    return token * kTileRows + (row ^ token / 2 * 8);
  }

  float values_[N * kTileRows];
  Barrier full_, empty_;
};

// One warp's share of a tile: every fourth eight of its tokens.
template <int N>
class TotalsFinisher {
 public:
  __device__ TotalsFinisher(const Epilogue& epilogue, const PackedView& weights,
                            const OperandView& x, const TileTask& task, int live,
                            const TileTotals<N>& totals)
      : epilogue_(epilogue),
        totals_(totals),
        task_(task),
        live_(live),
        row_scales_(weights.row_scales + task.tile * kTileRows) {
    const Segment& segment = weights.segment_of(task.tile);
    first_output_ = segment.first_output + (task.tile - segment.first_tile) * kTileRows;
    rows_ = segment.first_output + segment.outputs - first_output_;
    const int token = 8 * (first_eight_ + lane() / 8 * kWarps) + lane() % 8;
    if (token < task.tokens) token_scale_ = x.scale(task.first_token + token);
  }

  __device__ void finish() const {
    if (epilogue_.kind == Epilogue::Kind::kStore) return store();
    if (epilogue_.kind == Epilogue::Kind::kGated) return gate();
    add_and_norm();
  }

 private:
  static constexpr int kWarps = kGroupThreads / kWarpSize;
  static_assert(N <= kGroupThreads, "a thread holds one token's scale");

  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  // To write an operand, half of the warp takes a token, and each lane one core matrix of it.
  __device__ static int core() { return lane() % 16; }
  __device__ static int token_of_pass(int pass) { return 2 * pass + lane() / 16; }

  // Calls visit(eight, the step's row of its first token).
  template <class Visit>
  __device__ void for_each_eight(const Visit& visit) const {
#pragma unroll 1
    for (int eight = first_eight_; 8 * eight < task_.tokens; eight += kWarps) {
      visit(eight, task_.first_token + 8 * eight);
    }
  }
  __device__ float token_scale(int eight, int token) const {
    return __shfl_sync(kWholeWarp, token_scale_, eight / kWarps * 8 + token);
  }
  __device__ static float scaled(float total, float row_scale, float token_scale) {
    return __fmul_rn(total * row_scale, token_scale);
  }
  __device__ float per_output(int row) const {
    return epilogue_.per_output && row < rows_ ? epilogue_.per_output[first_output_ + row] : 0;
  }

  __device__ void store() const {
    float scales[4], biases[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scales[i] = row_scales_[32 * i + lane()];
      biases[i] = per_output(32 * i + lane());
    }
    for_each_eight([&](int eight, int first) {
#pragma unroll
      for (int token = 0; token < 8; ++token) {
        const float scale = token_scale(eight, token);
        float* to = epilogue_.rows.row(first + token) + first_output_ + lane();
        float results[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float total = totals_.template at<float>(eight, token, 32 * i + lane());
          results[i] = scaled(total, scales[i], scale) + biases[i];
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          store_if(first + token < live_ && 32 * i + lane() < rows_, to + 32 * i, results[i]);
        }
      }
    });
  }

  // Four rows make two columns, and the tile makes half of each 16 bytes of the operand.
  __device__ void gate() const {
    const OperandView& out = epilogue_.operand;
    const auto* row_scales = reinterpret_cast<const float4*>(row_scales_) + core();
    const float4 scales[2] = {row_scales[0], row_scales[16]};
    const int place = out.place_of(first_output_ / 2 + 2 * core());
    for_each_eight([&](int eight, int first) {
#pragma unroll
      for (int pass = 0; pass < 4; ++pass) {
        const int token = token_of_pass(pass);
        const float scale = token_scale(eight, token);
        const int real_rows = first + token < live_ ? rows_ : 0;
        uint32_t words[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int row = 64 * i + 4 * core();
          const auto v = totals_.template at<float4>(eight, token, row);
          const float4& s = scales[i];
          const float low = swiglu(scaled(v.x, s.x, scale), scaled(v.y, s.y, scale));
          const float high = swiglu(scaled(v.z, s.z, scale), scaled(v.w, s.w, scale));
          words[i] = as_bits(
              {out.narrow(row < real_rows ? low : 0), out.narrow(row + 2 < real_rows ? high : 0)});
        }
        *reinterpret_cast<uint2*>(out.data + out.offset(first, place) + 8 * token) = {words[0],
                                                                                      words[1]};
      }
    });
  }

  __device__ void add_and_norm() const {
    const OperandView& out = epilogue_.operand;
    const auto row_of = [](int i) { return 32 * i + 2 * core(); };
    float2 scales[4], gains[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scales[i] = *reinterpret_cast<const float2*>(row_scales_ + row_of(i));
      gains[i] = {per_output(row_of(i)), per_output(row_of(i) + 1)};
    }
    const auto in_rows = [&](int token, int i) {
      return reinterpret_cast<float2*>(epilogue_.rows.row(token) + first_output_ + row_of(0)) +
             16 * i;
    };
    const auto is_real = [&](int token, int i) { return token < live_ && row_of(i) < rows_; };
    for_each_eight([&](int eight, int first) {
      float2 residual[4][4];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int token = first + token_of_pass(i / 4);
        residual[i / 4][i % 4] = load_or_zero(is_real(token, i % 4), in_rows(token, i % 4));
      }
#pragma unroll
      for (int pass = 0; pass < 4; ++pass) {
        const int in_eight = token_of_pass(pass), token = first + in_eight;
        const float scale = token_scale(eight, in_eight);
        uint32_t normed[4];
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const auto v = totals_.template at<float2>(eight, in_eight, row_of(i));
          const float2 added = is_real(token, i) ? float2{scaled(v.x, scales[i].x, scale),
                                                          scaled(v.y, scales[i].y, scale)}
                                                 : float2{};
          const float2 sum{residual[pass][i].x + added.x, residual[pass][i].y + added.y};
          store_if(is_real(token, i), in_rows(token, i), sum);
          normed[i] = as_bits({out.narrow(sum.x * gains[i].x), out.narrow(sum.y * gains[i].y)});
          squares = add_squares(squares, sum);
        }
        *reinterpret_cast<uint4*>(out.data + out.offset(first, first_output_ + 8 * core()) +
                                  8 * in_eight) = {normed[0], normed[1], normed[2], normed[3]};
        store_if(core() == 0, out.squares + task_.tile * out.row_capacity + token, squares);
      }
    });
  }

  // Adds 32 rows: a tree over each 16, and then one 16 after the other. It is right in core 0.
  __device__ static float add_squares(float total, float2 pair) {
    float square = fmaf(pair.x, pair.x, pair.y * pair.y);
#pragma unroll
    for (int other = 1; other < 8; other *= 2) square += __shfl_xor_sync(kWholeWarp, square, other);
    return total + square + __shfl_xor_sync(kWholeWarp, square, 8);
  }

  const Epilogue& epilogue_;
  const TileTotals<N>& totals_;
  TileTask task_;
  int live_;
  const float* row_scales_;
  int first_output_;
  int rows_;  // from here on they are padding
  // The shuffle shows the compiler that the warp agrees on it.
  int first_eight_ = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize % kWarps, 0);
  float token_scale_ = 0;
};

// The work of the finishing warp group, once the previous kernel has ended.
template <int N>
__device__ inline void finish_tiles(const TileSchedule& schedule, const Epilogue& epilogue,
                                    const PackedView& weights, const OperandView& x, int live,
                                    TileTotals<N>& totals) {
  int parity = 0;
  schedule.for_each([&](const TileTask& task) {
    const TotalsFinisher<N> finisher(epilogue, weights, x, task, live, totals);
    totals.acquire(parity);
    __syncwarp();
    if (!task.repeated) finisher.finish();
    totals.release();
  });
}

}  // namespace lockstep::cuda
