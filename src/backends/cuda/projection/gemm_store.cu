#include "backends/cuda/projection/gemm.cuh"

namespace lockstep::cuda {
namespace {

struct StoreEpilogue {
  static constexpr bool kLargeRing = false;
  const float* bias;
  RowsView out;

  template <int N>
  __device__ float2 prepare(const TileShare& share) const {
    const auto load = [&](int output) {
      return bias && output < share.end_output ? bias[output] : 0;
    };
    return {load(share.output), load(share.output + 1)};
  }

  template <int N>
  __device__ void finish(const TileShare& share, float2 biases, const Sums<N>& values) const {
#pragma unroll
    for (int i = 0; i < N / 4; ++i) {
      if (share.token(i) >= share.live) break;
      const float2 pair = share.pair(values, i);
      float* to = out.row(share.token(i)) + share.output;
      if (share.output < share.end_output) to[0] = pair.x + biases.x;
      if (share.output + 1 < share.end_output) to[1] = pair.y + biases.y;
    }
  }
};

}  // namespace

void PackedMatrix::multiply(const OperandView& x, RowCount count, const float* bias,
                            const RowsView& out) const {
  launch<5120>(x, count, StoreEpilogue{bias, out});
}

}  // namespace lockstep::cuda
