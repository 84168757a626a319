// What the two ways to finish a hyper-connection's read share.
#pragma once

#include "backends/cuda/activations.cuh"
#include "backends/cuda/streams/stream_block.cuh"

namespace lockstep::cuda {

struct PackedView;

namespace streams {

// down Y || inject Y, as the sum of some parts.
struct Products {
  RowsView first;
  int parts;
  size_t stride;  // from a part to the next

  __device__ float* row(int part, int index) const { return first.row(index) + part * stride; }
};

// Stores two neighbouring values of x. mixing(s) gives their m in stream s.
template <class Mixing>
__device__ void mix(int count, const OperandView& normed, const Mixing& mixing, int row, int column,
                    const OperandView& x) {
  constexpr int kLoads = 4;  // streams in flight at once
  float2 sum{};
#pragma unroll 1
  for (int first = 0; first < count; first += kLoads) {
    half2 y[kLoads];
    float2 m[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int stream = min(first + i, count - 1);
      const int place = OperandView::place_of(stream * x.width + column);
      y[i] = *reinterpret_cast<const half2*>(normed.data + normed.offset(row, place));
      m[i] = mixing(stream);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (first + i >= count) break;
      sum.x = __fadd_rn(sum.x, gated(__low2float(y[i]), m[i].x));
      sum.y = __fadd_rn(sum.y, gated(__high2float(y[i]), m[i].y));
    }
  }
  const float factor = normed.unit / count;
  x.store(row, column, sum.x * factor, sum.y * factor);
}

// The products of the route "fused-streams", for replies.
bool fits_fused(const StreamShape& shape);
int fused_parts(const StreamShape& shape);
void launch_down(Context& context, const PackedView& weights, const OperandView& normed,
                 const Products& out);
void launch_up_and_mix(Context& context, const PackedView& weights, const OperandView& low,
                       const OperandView& normed, const OperandView& x);

}  // namespace streams
}  // namespace lockstep::cuda
