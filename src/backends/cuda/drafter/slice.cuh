// The shares of an operand that one thread moves with 16-byte loads and stores.
#pragma once

#include "backends/cuda/activations.cuh"

namespace lockstep::cuda {

// The stored values of a row at eight neighbouring places.
struct Piece {
  static constexpr int kSize = 8;

  uint32_t pairs[kSize / 2];

  __device__ static Piece load(const OperandView& x, int row, int place) {
    const uint4 bits = *reinterpret_cast<const uint4*>(x.data + x.offset(row, place));
    return {bits.x, bits.y, bits.z, bits.w};
  }
  __device__ void store(const OperandView& out, int row, int place) const {
    *reinterpret_cast<uint4*>(out.data + out.offset(row, place)) = {pairs[0], pairs[1], pairs[2],
                                                                    pairs[3]};
  }

  // Before the row's scale.
  __device__ float stored(int i) const {
    return __half2float(__ushort_as_half(uint16_t(pairs[i / 2] >> i % 2 * 16)));
  }
  __device__ void set_pair(int pair, float first, float second) {
    pairs[pair] = __half_as_ushort(OperandView::narrow(first)) |
                  uint32_t{__half_as_ushort(OperandView::narrow(second))} << 16;
  }
};

// Slice s of a group is columns 4s to 4s + 3 of each of its quarters, which make two pieces.
struct Slice {
  static constexpr int kPerGroup = 8;

  float4 quarters[4];

  __device__ static int column(int slice, int quarter) { return 32 * quarter + 4 * slice; }

  __device__ void store(const OperandView& out, int row, int group, int slice) const {
    Piece first, second;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      first.set_pair(i, quarters[i].x, quarters[i].y);
      second.set_pair(i, quarters[i].z, quarters[i].w);
    }
    const int place = group * OperandView::kGroup + 2 * Piece::kSize * slice;
    first.store(out, row, place);
    second.store(out, row, place + Piece::kSize);
  }
};

}  // namespace lockstep::cuda
