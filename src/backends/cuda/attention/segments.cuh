// How the split route cuts a sequence's keys, and puts the pieces together again.
//
// A segment is a run of pages that depends on nothing but their positions. A row's softmax starts
// afresh in each, and the results are folded from the first to the last, by one block or by
// several.
#pragma once

#include <cuda_runtime.h>

#include "ops/step.h"

namespace lockstep::cuda::attention {

// Twice this many segments have one page each. Then each such count has twice the length before.
inline constexpr int kSegmentsPerDoubling = 16;

constexpr int segment_of(int page) {
  int doublings = 0;
  while (page >> doublings >= 2 * kSegmentsPerDoubling) ++doublings;
  return doublings * kSegmentsPerDoubling + (page >> doublings);
}

constexpr int first_page_of(int segment) {
  const int doublings = segment < kSegmentsPerDoubling ? 0 : segment / kSegmentsPerDoubling - 1;
  return (segment - doublings * kSegmentsPerDoubling) << doublings;
}

constexpr int segments_through(int position) { return segment_of(position / kPageTokens) + 1; }

static_assert([] {
  for (int page = 0; page < 5000; ++page) {
    const int segment = segment_of(page);
    if (page < first_page_of(segment) || page >= first_page_of(segment + 1)) return false;
  }
  return true;
}());

// 2^x, exactly 1 at 0 and exactly 0 at minus infinity.
__device__ inline float power_of_two(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ inline float blend(float earlier, float later, float2 weights) {
  return __fmaf_rn(earlier, weights.x, __fmul_rn(later, weights.y));
}

// A softmax over some keys. Scores are in powers of two; `total` sums 2^(score - top).
struct alignas(8) Softmax {
  float top = -INFINITY;
  float total = 0;

  // Takes in later keys. Returns the weights that blend the two sums of values.
  __device__ float2 fold(const Softmax& later) {
    const float both = fmaxf(top, later.top);
    const float2 weights{power_of_two(top - both), power_of_two(later.top - both)};
    top = both;
    total = blend(total, later.total, weights);
    return weights;
  }
};

// Where a row's partials lie. The first slot holds the fold of some segments, and each later
// segment has its own.
struct alignas(8) RowSlots {
  int first = 0;
  int folded = 1;

  constexpr int offset_of(int segment) const { return segment < folded ? 0 : segment - folded + 1; }
};

// What each head of each row has summed.
struct Partials {
  float* sums;         // [slot][head][index]
  Softmax* softmaxes;  // [slot][head]
  RowSlots* rows;      // from the walkers; or null, and each row has a slot for every segment
  int segments;        // of the longest sequence
  int heads;
};

}  // namespace lockstep::cuda::attention
