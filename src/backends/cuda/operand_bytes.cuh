// The 8-bit copy of an operand's prompt rows, for --prefill-activations 8.
//
// It is a function of the FP16 values alone, so it has the same bits whichever kernel makes it.
#pragma once

#include <cuda_fp16.h>

#include "backends/cuda/device_step.h"
#include "backends/cuda/ptx.cuh"
#include "backends/cuda/runtime.h"

namespace lockstep::cuda {

// A thread's share of one row's 128 columns, as the accumulators of an MMA have it: in thread t of
// a quad, pair j is the columns 8j + 2t and 8j + 2t + 1.
using GroupShare = half2[16];

// Rows count from the first prompt row. A row's group of 128 columns has one scale, and its codes
// lie share after share. Sixteen codes of eight rows form a core matrix; the eight core matrices of
// eight rows follow one another, then come the next eight rows, and then the next group.
struct ByteView {
  static constexpr int kGroup = 128;
  static constexpr float kTopCode = 127;

  uint8_t* codes;  // or null, where nobody wants bytes
  float* scales;   // [group][row]
  int first_row;   // in the step
  int row_capacity;

  __host__ __device__ explicit operator bool() const { return codes != nullptr; }
  __host__ __device__ static constexpr int offset_in_group(int row, int place) {
    return (row & ~7) * kGroup + place / 16 * 128 + row % 8 * 16 + place % 16;
  }
  // Of the prompt rows from `index` on, which is a multiple of 8.
  __device__ uint8_t* codes_of(int index, int group) const {
    return codes + (size_t(group) * row_capacity + index) * kGroup;
  }

  // The whole warp calls this, each quad with a row of the step. Only `wanted` rows are written.
  __device__ void store_group(int row, int group, const GroupShare& share, bool wanted) const {
    half2 most = __habs2(share[0]);
#pragma unroll
    for (int j = 1; j < 16; ++j) most = larger(most, __habs2(share[j]));
    most = larger(most, __shfl_xor_sync(kWholeWarp, most, 1));
    most = larger(most, __shfl_xor_sync(kWholeWarp, most, 2));
    const float largest = __low2float(larger(most, __lowhigh2highlow(most)));
    if (!wanted) return;

    const int index = row - first_row, t = threadIdx.x % 4;
    if (t == 0) scales[group * row_capacity + index] = largest * (1 / kTopCode);
    const float factor = largest > 0 ? __fdividef(kTopCode, largest) : 0;
    uint8_t* to = codes_of(0, group) + offset_in_group(index, 32 * t);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const half2* pairs = share + 8 * i;
      *reinterpret_cast<uint4*>(to + offset_in_group(0, 16 * i)) = {
          encode(pairs[0], pairs[1], factor), encode(pairs[2], pairs[3], factor),
          encode(pairs[4], pairs[5], factor), encode(pairs[6], pairs[7], factor)};
    }
  }

  // Of two magnitudes. NaN wins, so that it reaches the scale and is not lost.
  __device__ static half2 larger(half2 a, half2 b) {
    return as_half2(__vmaxu2(as_bits(a), as_bits(b)));
  }

 private:
  __device__ uint32_t encode(half2 first, half2 second, float factor) const {
    return permute(encode(first, factor), encode(second, factor), 0x5410);
  }
  // Two codes, in the low half.
  __device__ uint32_t encode(half2 pair, float factor) const {
    const float2 values = __half22float2(pair);
    constexpr float kRounder = 0x1.8p23F;  // leaves the nearest integer in a sum's low bits
    return permute(__float_as_uint(fmaf(values.x, factor, kRounder)),
                   __float_as_uint(fmaf(values.y, factor, kRounder)), 0x40);
  }
};

// The memory, and which rows of it are up to date.
class OperandBytes {
 public:
  static constexpr int kRowMultiple = 128;  // that the GEMM reads

  OperandBytes(int rows, int width);

  ByteView view(const Prompts& prompts) const;
  bool holds(const Prompts& prompts) const {
    return prompts.first_row == first_row_ && prompts.rows == rows_;
  }
  void set_held(const Prompts& prompts) {
    first_row_ = prompts.first_row;
    rows_ = prompts.rows;
  }

 private:
  int row_capacity_;
  DeviceArray<uint8_t> codes_;
  DeviceArray<float> scales_;
  int first_row_ = 0;
  int rows_ = 0;
};

}  // namespace lockstep::cuda
