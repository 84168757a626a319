// A warp's 16 rows of an expert, in the layout of projection/packed_layout.cuh. No other warp needs
// them, so they go from L2 straight to registers.
#pragma once

#include "backends/cuda/projection/packed_group.cuh"

namespace lockstep::cuda {

// One matrix of some experts. If its rows are paired, a packed tile holds 256 of them: the even
// ones in its first groups of columns, and the odd ones in the rest. Each half counts as a tile.
struct PackedExperts {
  const char* data;
  const float* row_scales;
  DType type;
  int rows, groups;  // of one expert, before any pairing
  int tile_units, unit_bytes;
  bool paired;
};

class ExpertSlab {
 public:
  __device__ ExpertSlab(const PackedExperts& matrix, int expert, int slab)
      : matrix_(matrix), thread_(slab % kTileWarps * kWarpSize + threadIdx.x % kWarpSize) {
    const unsigned counted = expert * (matrix.rows / kTileRows) + slab / kTileWarps;
    const size_t tile = counted >> matrix.paired;
    first_group_ = (counted & matrix.paired) * matrix.groups;
    tile_ = matrix.data + tile * (matrix.tile_units * matrix.unit_bytes);
    row_scales_ =
        reinterpret_cast<const float2*>(matrix.row_scales + tile * kTileRows) + thread_ / 4;
  }

  // Of the thread's two rows.
  __device__ float2 row_scales() const { return *row_scales_; }

  // A tile's slabs run at about the same time, so each asks for an eighth of a group's bytes,
  // whoever reads them.
  __device__ void prefetch(int group) const {
    constexpr int kSector = 32;
    const int bytes = matrix_.unit_bytes / (2 * kTileWarps);
    const char* own = tile_ + ((first_group_ + group) * kTileWarps + thread_ / kWarpSize) * bytes;
#pragma unroll 1
    for (int i = thread_ % kWarpSize * kSector; i < bytes; i += kWarpSize * kSector) {
      prefetch_to_l2(own + i);
    }
  }

  template <class Use>
  __device__ __forceinline__ void convert(int group, const Use& use) const {
    convert_group(matrix_.type, tile_, first_group_ + group, thread_, use);
  }

 private:
  const PackedExperts& matrix_;
  int thread_;  // of the tile
  int first_group_;
  const char* tile_;
  const float2* row_scales_;
};

}  // namespace lockstep::cuda
