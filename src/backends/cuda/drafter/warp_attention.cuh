// Sixteen queries of one warp against runs of sixteen keys in shared memory, and the merging of
// what several warps or blocks have gathered.
#pragma once

#include "backends/cuda/attention/page.cuh"
#include "backends/cuda/attention/segments.cuh"
#include "backends/cuda/drafter/slice.cuh"

namespace lockstep::cuda::drafter {

using attention::lane_index;
using attention::power_of_two;
using attention::warp_index;

inline constexpr int kHeadSize = OperandView::kGroup;
inline constexpr int kRun = 16;

// A ring's entry in shared memory. The padding keeps ldmatrix free of bank conflicts.
struct alignas(16) Entry {
  half key[kHeadSize];
  half value[kHeadSize];
  half padding[8];
};

// What a query has gathered from some keys, in powers of two relative to its top score. The
// padding spreads a warp's stores over the banks.
struct alignas(32) Gathered {
  float sums[kHeadSize];
  float top, total;
  float padding[6];
};

// A thread's slice of the same.
struct GatheredSlice {
  Slice sums;
  float top, total;

  __device__ void write(Gathered& to, int slice) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      *reinterpret_cast<float4*>(to.sums + Slice::column(slice, i)) = sums.quarters[i];
    }
    if (slice == 0) *reinterpret_cast<float2*>(&to.top) = {top, total};
  }

  __device__ Slice mean() const {
    const float factor = __fdividef(1, total);
    Slice mean;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 sum = sums.quarters[i];
      mean.quarters[i] = {sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor};
    }
    return mean;
  }
};

// Adds up parts[i x pitch], for i below `count`, in order. Past the count the last part is read
// again with no weight, so that no branch keeps the loads apart.
template <int kMost, class Load>
__device__ GatheredSlice merge(const Gathered* parts, int pitch, int count, int slice,
                               const Load& load) {
  float2 softmaxes[kMost];
  GatheredSlice merged{.top = -INFINITY};
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    softmaxes[i] = load(reinterpret_cast<const float2*>(&parts[min(i, count - 1) * pitch].top));
    merged.top = fmaxf(merged.top, softmaxes[i].x);
  }
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    const float weight = i < count ? power_of_two(softmaxes[i].x - merged.top) : 0;
    merged.total = fmaf(weight, softmaxes[i].y, merged.total);
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const float* from = parts[min(i, count - 1) * pitch].sums + Slice::column(slice, quarter);
      const float4 part = load(reinterpret_cast<const float4*>(from));
      float4& sum = merged.sums.quarters[quarter];
      sum = {fmaf(weight, part.x, sum.x), fmaf(weight, part.y, sum.y), fmaf(weight, part.z, sum.z),
             fmaf(weight, part.w, sum.w)};
    }
  }
  return merged;
}

// Lane 4g + t has queries g and g + 8, its two halves, and columns 2t and 2t + 1 of every eight.
class WarpAttention {
 public:
  // Each query stands in the place of an entry's key, scaled so that scores are powers of two.
  __device__ explicit WarpAttention(const Entry* queries) {
    const half* row = queries[lane_index() % 16].key + lane_index() / 16 * 8;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      load_matrices(queries_[step], shared_address(row + 16 * step));
    }
  }

  __device__ static int query(int side) { return lane_index() / 4 + 8 * side; }

  // The thread's query on each side sees the entries from seen[side].x up to seen[side].y. The
  // others' values must be finite.
  __device__ void add(const Entry* entries, const int2 (&seen)[2]) {
    float scores[2][4] = {};
    const half* key = entries[lane_index() / 16 * 8 + lane_index() % 8].key + (lane_index() & 8);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t keys[4];
      load_matrices(keys, shared_address(key + 16 * step));
      warp_mma(scores[0], queries_[step], keys[0], keys[1]);
      warp_mma(scores[1], queries_[step], keys[2], keys[3]);
    }

    uint32_t weights[4];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float own[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int entry = i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
        const bool visible = entry >= seen[side].x && entry < seen[side].y;
        own[i] = visible ? scores[i / 2][2 * side + i % 2] : -INFINITY;
      }
      weigh(side, own);
      weights[side] = as_bits(__floats2half2_rn(own[0], own[1]));
      weights[side + 2] = as_bits(__floats2half2_rn(own[2], own[3]));
    }

    const half* value = entries[lane_index() % 16].value + lane_index() / 16 * 8;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t values[4];
      load_transposed(values, shared_address(value + 16 * step));
      warp_mma(sums_[2 * step], weights, values[0], values[1]);
      warp_mma(sums_[2 * step + 1], weights, values[2], values[3]);
    }
  }

  __device__ void write(Gathered* queries) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      Gathered& to = queries[query(side)];
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        *reinterpret_cast<float2*>(to.sums + 8 * i + lane_index() % 4 * 2) = {
            sums_[i][2 * side], sums_[i][2 * side + 1]};
      }
      float total = totals_[side];
      total += __shfl_xor_sync(kWholeWarp, total, 1);
      total += __shfl_xor_sync(kWholeWarp, total, 2);
      if (lane_index() % 4 == 0) *reinterpret_cast<float2*>(&to.top) = {tops_[side], total};
    }
  }

 private:
  static constexpr int kSteps = kHeadSize / 16;
  // Below any score, but finite, so that a query that has seen nothing yet computes no NaN.
  static constexpr float kLowest = -1e30F;

  // Turns scores into weights, under the running softmax.
  __device__ void weigh(int side, float (&scores)[4]) {
    float top = fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]));
    top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, 1));
    top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, 2));
    top = fmaxf(top, tops_[side]);
    const float decay = power_of_two(tops_[side] - top);
    tops_[side] = top;
    totals_[side] *= decay;
#pragma unroll
    for (float& score : scores) {
      score = power_of_two(score - top);
      totals_[side] += score;
    }
#pragma unroll
    for (float(&sums)[4] : sums_) {
      sums[2 * side] *= decay;
      sums[2 * side + 1] *= decay;
    }
  }

  uint32_t queries_[kSteps][4];
  float sums_[2 * kSteps][4] = {};
  float tops_[2] = {kLowest, kLowest};
  float totals_[2] = {};  // of this thread's keys
};

}  // namespace lockstep::cuda::drafter
