// x' = R (x / t) for each 256 columns of an operand: what rotated weights multiply.
//
// It is a function of the FP16 values alone, so it has the same bits whichever kernel makes it. The
// places of an operand permute the bits of a column's index, which leaves the Hadamard matrix as it
// is. So the butterflies run over places, from the nearest to the farthest.
#pragma once

#include "backends/cuda/activations.cuh"
#include "formats/hadamard.h"

namespace lockstep::cuda {

// Where and how a kernel stores rotated values. A span is the 256 columns that rotate together.
struct Rotation {
  static constexpr int kSpan = hadamard::kSize;

  half* data;            // laid out as the operand; or null, where nobody wants them
  const float* factors;  // for each place: its input sign over t, and a power of two
  const uint4* signs;    // the output signs of a span's places, as the sign bits of halves
  unsigned* arrivals;    // [span][row]; zero between launches
  ByteView bytes;        // if not null, the rows of prompts go here instead

  __host__ __device__ explicit operator bool() const { return data != nullptr; }
};

// One span of one row, in kLanes neighbouring lanes; the whole warp takes part. Many lanes finish a
// few rows soonest, and four take the fewest instructions and read whole lines.
template <int kLanes>
class RotatedSpan {
 public:
  static constexpr int kRows = kWarpSize / kLanes;  // of a warp

  // The warp takes rows from `first_row` on, as far as they lie before `end_row`.
  __device__ RotatedSpan(const Rotation& rotation, const OperandView& x, int span, int first_row,
                         int end_row)
      : rotation_(rotation),
        x_(x),
        span_(span),
        row_(first_row + threadIdx.x % kWarpSize / kLanes),
        real_(row_ < end_row) {
    load();
    mix_in_thread<1, kVector>();
    mix_across_lanes();
    mix_in_thread<kVector, kValues>();
  }

  __device__ void store() const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const uint4 vector = narrow(i);
      if (real_) *reinterpret_cast<uint4*>(rotation_.data + offset(i)) = vector;
    }
  }

  __device__ void store_bytes() const {
    static_assert(kLanes == 4, "a quad holds a GroupShare");
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      GroupShare share;
#pragma unroll
      for (int j = 0; j < 4; ++j) OperandView::set_share(share, j, narrow(4 * group + j));
      rotation_.bytes.store_group(row_, 2 * span_ + group, share, real_);
    }
  }

 private:
  static constexpr int kVector = sizeof(uint4) / sizeof(half);
  static constexpr int kValues = Rotation::kSpan / kLanes, kVectors = kValues / kVector;

  __device__ static int vector(int i) { return i * kLanes + threadIdx.x % kLanes; }
  __device__ int place(int i) const { return span_ * Rotation::kSpan + vector(i) * kVector; }
  __device__ size_t offset(int i) const {
    constexpr int kInGroup = OperandView::kGroup / kVector;
    return x_.offset(row_, place(0)) + x_.offset(0, i * kLanes / kInGroup * OperandView::kGroup) +
           x_.offset(0, i * kLanes % kInGroup * kVector);
  }

  // Past L1, since another block of this kernel may have written the values.
  __device__ void load() {
    uint4 stored[kVectors] = {};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (real_) stored[i] = __ldcg(reinterpret_cast<const uint4*>(x_.data + offset(i)));
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const auto* factors = reinterpret_cast<const float4*>(rotation_.factors + place(i));
      const auto scale = [](float* to, uint32_t first, uint32_t second, float4 by) {
        to[0] = __fmul_rn(__low2float(as_half2(first)), by.x);
        to[1] = __fmul_rn(__high2float(as_half2(first)), by.y);
        to[2] = __fmul_rn(__low2float(as_half2(second)), by.z);
        to[3] = __fmul_rn(__high2float(as_half2(second)), by.w);
      };
      scale(values_ + kVector * i, stored[i].x, stored[i].y, __ldg(factors));
      scale(values_ + kVector * i + 4, stored[i].z, stored[i].w, __ldg(factors + 1));
    }
  }

  template <int kDistance, int kEnd>
  __device__ void mix_in_thread() {
    if constexpr (kDistance < kEnd) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        if ((i & kDistance) != 0) continue;
        const float difference = __fsub_rn(values_[i], values_[i | kDistance]);
        values_[i] = __fadd_rn(values_[i], values_[i | kDistance]);
        values_[i | kDistance] = difference;
      }
      mix_in_thread<2 * kDistance, kEnd>();
    }
  }

  __device__ void mix_across_lanes() {
#pragma unroll 1
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const float sign = (threadIdx.x & distance) == 0 ? 1 : -1;
#pragma unroll
      for (float& value : values_) {
        value = __fmaf_rn(value, sign, __shfl_xor_sync(kWholeWarp, value, distance));
      }
    }
  }

  __device__ uint4 narrow(int i) const {
    const auto pair = [&](int j) {
      const float* two = values_ + kVector * i + 2 * j;
      return as_bits({OperandView::narrow(two[0]), OperandView::narrow(two[1])});
    };
    const uint4 signs = __ldg(rotation_.signs + vector(i));
    return {pair(0) ^ signs.x, pair(1) ^ signs.y, pair(2) ^ signs.z, pair(3) ^ signs.w};
  }

  const Rotation& rotation_;
  const OperandView& x_;
  int span_, row_;
  bool real_;
  float values_[kValues];
};

// The columns of an operand that a block has filled, where `to_a_span` pieces make a span.
struct Pieces {
  int first, end, to_a_span;
};

// For a producer whose blocks share spans. A warp counts its block's pieces in, and calls
// rotate(span) for each span that they complete, so no warp waits. In every block one warp stands
// for the same rows, which `first_row` names, and has met their writers at a barrier.
template <class Rotate>
__device__ inline void for_each_completed_span(const Rotation& rotation, const OperandView& x,
                                               int first_row, Pieces pieces, const Rotate& rotate) {
  const int lane = threadIdx.x % kWarpSize, whole = pieces.to_a_span;
#pragma unroll 1
  for (int first = pieces.first / whole; first * whole < pieces.end; first += kWarpSize) {
    const int span = first + lane;
    const int own = min(pieces.end, (span + 1) * whole) - max(pieces.first, span * whole);
    unsigned* arrivals = rotation.arrivals + span * x.row_capacity + first_row;
    const bool completes = own > 0 && add_in_order(arrivals, own) + own == whole;
    if (completes) *arrivals = 0;
    __syncwarp();
#pragma unroll 1
    for (unsigned left = __ballot_sync(kWholeWarp, completes); left != 0; left &= left - 1) {
      rotate(first + __ffs(left) - 1);
    }
  }
}

// Starts bringing a span's factors from memory. A whole warp calls it.
__device__ inline void prefetch_factors(const Rotation& rotation, int span) {
  constexpr int kToALane = Rotation::kSpan / kWarpSize;
  prefetch_to_l2(rotation.factors + span * Rotation::kSpan + threadIdx.x % kWarpSize * kToALane);
}

}  // namespace lockstep::cuda
