#include "backends/cuda/projection/gemm.cuh"
#include "backends/cuda/projection/swiglu.cuh"

namespace lockstep::cuda {
namespace {

// A thread's two rows are the gate and the up row of one column.
struct GatedEpilogue {
  static constexpr bool kLargeRing = false;
  OperandView out;

  struct Nothing {};

  template <int N>
  __device__ Nothing prepare(const TileShare& /*share*/) const {
    return {};
  }

  // Padding tokens get zeros, which cost the next product the least power.
  template <int N>
  __device__ void finish(const TileShare& share, Nothing, const Sums<N>& values) const {
    if (share.output >= share.end_output) return;
#pragma unroll
    for (int i = 0; i < N / 4; ++i) {
      const float2 pair = share.pair(values, i);
      out.store(share.token(i), share.output / 2,
                share.token(i) < share.live ? swiglu(pair.x, pair.y) : 0);
    }
  }
};

}  // namespace

void PackedMatrix::multiply_gated(const OperandView& x, const OperandView& out) const {
  launch<5120>(x, RowCount::rows(context_), GatedEpilogue{out});
}

}  // namespace lockstep::cuda
