#include "backends/cuda/projection/gemm.cuh"

namespace lockstep::cuda {

// Old residuals are loaded a batch at a time, since a load cannot pass the stores before it.
// With few tokens there are registers to load them while the partial sums arrive.
template <int N>
constexpr int kBatch = N / 4 < 8 ? N / 4 : 8;
template <int N>
constexpr bool kEarly = N <= 16;

// A tile is one group of the normed operand. The width is even.
struct ResidualEpilogue {
  static constexpr bool kLargeRing = true;
  static_assert(kTileRows == OperandView::kGroup);
  ResidualTarget target;

  template <int N>
  struct Prepared {
    float2 gains;
    float2 old[kBatch<N>];
  };

  __device__ float2* residual(const TileShare& share, int i) const {
    const bool real = share.token(i) < share.live && share.output < share.end_output;
    return real ? reinterpret_cast<float2*>(target.residual.row(share.token(i)) + share.output)
                : nullptr;
  }

  template <int N>
  __device__ void load(const TileShare& share, int first, float2 (&old)[kBatch<N>]) const {
#pragma unroll
    for (int i = 0; i < kBatch<N>; ++i) {
      const float2* from = residual(share, first + i);
      old[i] = from ? *from : float2{};
    }
  }

  template <int N>
  __device__ Prepared<N> prepare(const TileShare& share) const {
    Prepared<N> prepared{};
    if (share.output < share.end_output) {
      prepared.gains = *reinterpret_cast<const float2*>(target.gain + share.output);
    }
    if constexpr (kEarly<N>) load<N>(share, 0, prepared.old);
    return prepared;
  }

  template <int N>
  __device__ void finish(const TileShare& share, Prepared<N> prepared,
                         const Sums<N>& values) const {
#pragma unroll
    for (int i = 0; i < N / 4; ++i) {
      if (!kEarly<N> && i % kBatch<N> == 0) load<N>(share, i, prepared.old);
      float2 sum{};  // padding stays zero
      if (float2* to = residual(share, i)) {
        const float2 old = prepared.old[i % kBatch<N>], added = share.pair(values, i);
        *to = sum = {old.x + added.x, old.y + added.y};
      }
      target.normed.store(share.token(i), share.output, sum.x * prepared.gains.x,
                          sum.y * prepared.gains.y);
      float squares = fmaf(sum.x, sum.x, sum.y * sum.y);
#pragma unroll
      for (int distance = 4; distance < kWarpSize; distance *= 2) {
        squares += __shfl_xor_sync(kWholeWarp, squares, distance);
      }
      if (threadIdx.x % kWarpSize < 4) {
        share.scratch[threadIdx.x / kWarpSize * N + share.token(i) - share.first_token] = squares;
      }
    }

    sync_first_threads<kTileThreads>();
    if (threadIdx.x < N) {
      float squares = 0;
#pragma unroll
      for (int warp = 0; warp < kTileWarps; ++warp)
        squares += share.scratch[warp * N + threadIdx.x];
      target.normed
          .squares[share.tile * target.normed.row_capacity + share.first_token + threadIdx.x] =
          squares;
    }
    sync_first_threads<kTileThreads>();
  }
};

void PackedMatrix::multiply_add(const OperandView& x, const ResidualTarget& target) const {
  launch<6144, 17408>(x, RowCount::rows(context_), ResidualEpilogue{target});
}

}  // namespace lockstep::cuda
