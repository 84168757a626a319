// A warp's two octets during a unit: their running softmax, and what becomes of their sums.
//
// Lane 4g + t has row g of both. Of MMA accumulators, number 4j + 2i + k is column 8j + 2t + k of
// octet i. Rows never meet in the arithmetic, so those that a lane does not own may hold anything.
#pragma once

#include "backends/cuda/attention/flash_layout.cuh"
#include "backends/cuda/attention/staging.cuh"

namespace lockstep::cuda::flash {

using attention::lane_index;
using attention::LayerView;

// The arguments of a launch.
struct Job {
  LayerView layer;
  Workspace workspace;
  OperandView out;
  ByteView bytes;
  Slab slab;
};

using Scores = float[kPageTokens / 2];

template <int kSize>
class WarpRows {
 public:
  // The sums are cut as an operand's groups are.
  static constexpr int kWidth = kSize < OperandView::kGroup ? kSize : OperandView::kGroup;
  static constexpr int kParts = kSize / kWidth;

  float sums[kParts][kWidth / 2] = {};

  __device__ WarpRows(const Job& job, const Unit& unit, int warp)
      : job_(job), unit_(unit), warp_(warp) {}

  // `page` counts in the unit.
  __device__ void mask(Scores& scores, int page) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int seen = unit_.chunk.keys_seen(shape(), row(i)) -
                       (unit_.first_page + page) * kPageTokens - own_column();
#pragma unroll
      for (int j = 0; j < kPageTokens / 4; ++j) {
        float& score = of_octet(scores, i, j);
        score = j / 2 * 8 + j % 2 < seen ? score : -INFINITY;
      }
    }
  }

  // Turns scores into weights. Returns what each octet's sums must first be multiplied by.
  __device__ float2 weigh(Scores& scores) { return {weigh(scores, 0), weigh(scores, 1)}; }

  // A factor of 1 changes no bit, so it does not matter which other rows make the warp multiply.
  __device__ void decay(float2 factors) {
    if (!__any_sync(kWholeWarp, factors.x != 1 || factors.y != 1)) return;
#pragma unroll
    for (int j = 0; j < kSize / 4; ++j) {
      sum(0, j) = __fmul_rn(sum(0, j), factors.x);
      sum(1, j) = __fmul_rn(sum(1, j), factors.y);
    }
  }

  // Folds the segment into those before it. Then the sums go to the next unit, or to the output.
  __device__ void finish() {
    volatile int* turns = job_.workspace.turns_of(unit_.tile, warp_);
    if (unit_.turn > 0) {
      while (*turns < unit_.turn) {
      }
      __threadfence();
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float& total = softmaxes_[i].total;
      total += __shfl_xor_sync(kWholeWarp, total, 1);
      total += __shfl_xor_sync(kWholeWarp, total, 2);
      if (unit_.first_page > 0 && owned(i)) fold(i);
    }
    __syncwarp();
    if (unit_.last) {
      write_output(0);
      write_output(1);
      return;
    }
    if (owned(0)) save(0);
    if (owned(1)) save(1);
    __threadfence();
    __syncwarp();
    if (lane_index() == 0) *turns = unit_.turn + 1;
  }

 private:
  // Below any score, but finite, so that a row which sees no key subtracts no infinities.
  static constexpr float kNoScore = -1e30F;
  // A row keeps its top until a score passes it by this much, so its sums seldom need a decay.
  static constexpr float kSlack = 8;

  // Number j of this lane's columns.
  template <int kCount>
  __device__ static float& of_octet(float (&accumulators)[kCount], int i, int j) {
    return accumulators[j / 2 * 4 + 2 * i + j % 2];
  }
  __device__ float& sum(int i, int j) {
    return of_octet(sums[j / (kWidth / 4)], i, j % (kWidth / 4));
  }

  __device__ static int own_column() { return lane_index() % 4 * 2; }
  __device__ const AttentionShape& shape() const { return job_.layer.shape; }
  __device__ int octet(int i) const { return unit_.first_octet + 2 * warp_ + i; }
  __device__ int row(int i) const {
    return octet(i) / group_of(shape()) * kOctetRows + lane_index() / 4;
  }
  __device__ bool owned(int i) const {
    return row(i) >= unit_.chunk.first_row && row(i) < unit_.chunk.end_row;
  }
  __device__ float4* saved_sums(int i) const {
    return job_.workspace.sums_of(unit_.kv_head, octet(i), kSize) + lane_index();
  }
  __device__ Softmax& saved_softmax(int i) const {
    const size_t index = job_.workspace.octet_index(unit_.kv_head, octet(i));
    return job_.workspace.softmaxes[index * kOctetRows + lane_index() / 4];
  }

  __device__ float weigh(Scores& scores, int i) {
    float tops[2] = {of_octet(scores, i, 0), of_octet(scores, i, 1)};
#pragma unroll
    for (int j = 2; j < kPageTokens / 4; ++j) {
      tops[j % 2] = fmaxf(tops[j % 2], of_octet(scores, i, j));
    }
    float top = fmaxf(tops[0], tops[1]);
    top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, 1));
    top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, 2));

    Softmax& softmax = softmaxes_[i];
    if (top <= softmax.top + kSlack) top = softmax.top;
    const float factor = attention::power_of_two(softmax.top - top);
    softmax = {top, __fmul_rn(softmax.total, factor)};
#pragma unroll
    for (int j = 0; j < kPageTokens / 4; ++j) {
      float& score = of_octet(scores, i, j);
      score = attention::power_of_two(score - top);
      softmax.total = __fadd_rn(softmax.total, score);
    }
    return factor;
  }

  __device__ void fold(int i) {
    Softmax both = saved_softmax(i);
    const float4* saved = saved_sums(i);
    float4 earlier[kSize / 16];
#pragma unroll
    for (int j = 0; j < kSize / 16; ++j) earlier[j] = __ldcg(saved + j * kWarpSize);
    const float2 weights = both.fold(softmaxes_[i]);
    softmaxes_[i] = both;
#pragma unroll
    for (int j = 0; j < kSize / 4; ++j) {
      const float4& four = earlier[j / 4];
      const float values[] = {four.x, four.y, four.z, four.w};
      sum(i, j) = attention::blend(values[j % 4], sum(i, j), weights);
    }
  }

  __device__ void save(int i) {
    if (own_column() == 0) saved_softmax(i) = softmaxes_[i];
    float4* saved = saved_sums(i);
#pragma unroll
    for (int j = 0; j < kSize / 4; j += 4) {
      __stcg(saved + j / 4 * kWarpSize,
             float4{sum(i, j), sum(i, j + 1), sum(i, j + 2), sum(i, j + 3)});
    }
  }

  __device__ void write_output(int i) {
    const int head = unit_.kv_head * group_of(shape()) + octet(i) % group_of(shape());
    const int own_row = row(i);
    const bool wanted = owned(i);
    const float factor =
        __fdividef(OperandView::kShrink / attention::kValueShrink, softmaxes_[i].total);
    // Adding zero gives every zero one sign, whatever empty folds and masked keys did to it.
#pragma unroll
    for (int j = 0; j < kSize / 4; ++j) sum(i, j) = __fmaf_rn(sum(i, j), factor, 0);
    if (shape().gated && wanted) apply_gate(i, job_.layer.gate(own_row, head) + own_column());

#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      half2 share[kWidth / 8];
#pragma unroll
      for (int j = 0; j < kWidth / 8; ++j) {
        share[j] = attention::without_infinities(
            __floats2half2_rn(of_octet(sums[part], i, 2 * j), of_octet(sums[part], i, 2 * j + 1)));
      }
      store(own_row, head * kSize + part * kWidth, share, wanted);
    }
  }

  __device__ void apply_gate(int i, const float* gate) {
    float2 inputs[kSize / 8];
#pragma unroll
    for (int j = 0; j < kSize / 8; ++j) inputs[j] = *reinterpret_cast<const float2*>(gate + 8 * j);
#pragma unroll
    for (int j = 0; j < kSize / 8; ++j) {
      sum(i, 2 * j) *= attention::sigmoid(inputs[j].x);
      sum(i, 2 * j + 1) *= attention::sigmoid(inputs[j].y);
    }
  }

  __device__ void store(int row, int column, const half2 (&share)[kWidth / 8], bool wanted) const {
    const OperandView& out = job_.out;
    if constexpr (kWidth == OperandView::kGroup) {
      if (wanted) out.store_group(row, column / kWidth, share);
      if (job_.bytes) job_.bytes.store_group(row, column / kWidth, share, wanted);
    } else if (wanted) {
#pragma unroll
      for (int j = 0; j < kWidth / 8; ++j) {
        const int place = OperandView::place_of(column + 8 * j + own_column());
        *reinterpret_cast<half2*>(out.data + out.offset(row, place)) = share[j];
      }
    }
  }

  const Job& job_;
  const Unit& unit_;
  int warp_;  // in the tile
  // Until finish(), a total is only this lane's share.
  Softmax softmaxes_[2] = {{kNoScore, 0}, {kNoScore, 0}};
};

}  // namespace lockstep::cuda::flash
