// What the split route's pages are made of. A strip is 16 x 32 numbers: the A operands of two
// m16n8k16 steps. Lane 4g + t has columns 8t to 8t + 7 of rows g and g + 8, the first four for the
// first step. The matching B operands are therefore eight consecutive halves.
#pragma once

#include "backends/cuda/attention/layer.cuh"
#include "backends/cuda/ptx.cuh"

namespace lockstep::cuda::attention {

inline constexpr int kWarps = 4;

__device__ inline int lane_index() { return threadIdx.x % kWarpSize; }
__device__ inline int warp_index() { return threadIdx.x / kWarpSize; }

// Every lane gets the same bits.
__device__ inline float sum_in_warp(float value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kWholeWarp, value, distance);
  }
  return value;
}

// A word of `Number`s holds those from index `first` on. Sets the one at `index`, if it is there.
template <class Number>
__device__ void insert(uint32_t& word, int first, int index, Number number) {
  constexpr unsigned kCount = sizeof(word) / sizeof(Number);
  constexpr uint32_t kOnes = Number(~0U);
  const uint32_t mask =
      unsigned(index - first) < kCount ? kOnes << (index % kCount * sizeof(Number) * 8) : 0;
  word = (word & ~mask) | (number * (~0U / kOnes) & mask);
}

template <KvFormat kFormat>
struct Strip;

template <>
struct Strip<KvFormat::kF16> {
  static constexpr int kBytes = 1024;

  using Number = uint16_t;

  uint4 steps[2];

  static constexpr int offset(int row, int column) {
    const int lane = row % 8 * 4 + column / 8;
    const int place = column % 4 / 2 * 4 + row / 8 * 2 + column % 2;
    return ((column % 8 / 4 * kWarpSize + lane) * 8 + place) * 2;
  }
  __device__ static Number encode(float value, half) {
    return __half_as_ushort(clamped_half(value));
  }
  // Of this lane's row g + 8 x `lower`, the word that begins at `column`, of its own eight.
  __device__ uint32_t& word(bool lower, int column) {
    uint4& step = steps[column / 4];
    return column % 4 == 0 ? (lower ? step.y : step.x) : (lower ? step.w : step.z);
  }
  __device__ void load(const std::byte* strip) {
    steps[0] = reinterpret_cast<const uint4*>(strip)[lane_index()];
    steps[1] = reinterpret_cast<const uint4*>(strip)[kWarpSize + lane_index()];
  }
  __device__ uint4 operand(int step) const { return steps[step]; }
};

// Codes are stored plus 128. As the low byte of the half 1024, that makes 1152 plus the code.
template <>
struct Strip<KvFormat::kQ8> {
  static constexpr int kBytes = 512;

  using Number = uint8_t;

  uint4 codes;

  static constexpr int offset(int row, int column) {
    return (row % 8 * 4 + column / 8) * 16 + row / 8 * 8 + column % 8;
  }
  __device__ static Number encode(float value, half scale) { return q8_code(value, scale) + 128; }
  __device__ uint32_t& word(bool lower, int column) {
    return column == 0 ? (lower ? codes.z : codes.x) : (lower ? codes.w : codes.y);
  }
  __device__ void load(const std::byte* strip) {
    codes = reinterpret_cast<const uint4*>(strip)[lane_index()];
  }
  __device__ uint4 operand(int step) const {
    const uint32_t upper = step == 0 ? codes.x : codes.y;
    const uint32_t lower = step == 0 ? codes.z : codes.w;
    return {widen(upper, 0x4140), widen(lower, 0x4140), widen(upper, 0x4342), widen(lower, 0x4342)};
  }
  __device__ static uint32_t widen(uint32_t word, uint32_t selector) {
    return as_bits(__hsub2(as_half2(permute(word, 0x64, selector)), as_half2(0x64806480)));
  }
};

// sums += strip x columns, where lane 4g + t brings rows 8t to 8t + 7 of column g. It holds the
// sums of rows g (the first two) and g + 8, in columns 2t and 2t + 1.
template <class Strip>
__device__ void multiply(float (&sums)[4], const Strip& strip, uint4 columns) {
  const uint4 first = strip.operand(0);
  const uint4 second = strip.operand(1);
  warp_mma(sums, {first.x, first.y, first.z, first.w}, columns.x, columns.y);
  warp_mma(sums, {second.x, second.y, second.z, second.w}, columns.z, columns.w);
}

}  // namespace lockstep::cuda::attention
