// A packed matrix as 8-bit codes, with one scale to a row.
//
// The codes exist only in scratch memory that all matrices share, from just before a product until
// the next. Converting there costs three instructions a weight once. In the GEMM it would cost them
// for each tile of tokens, in the issue slots that rescaling the groups' sums needs.
#pragma once

#include "backends/cuda/activations.cuh"
#include "backends/cuda/projection/packed_matrix.cuh"

namespace lockstep::cuda {

// Some neighbouring tiles of 128 rows, in pairs; the last may lack its second. A pair has its rows'
// scales, and then its groups, which are laid out as a ByteView's.
struct ByteSlab {
  static constexpr int kScaleBytes = 2 * kTileRows * sizeof(float);
  static constexpr int kTileBytes = kTileRows * ByteView::kGroup;  // in a group

  char* data;
  size_t pair_bytes;
  int first_tile, end_tile;  // the first is even
  float* token_scales;       // OperandView::scale() of each prompt row

  __device__ char* pair_of(int tile) const { return data + (tile - first_tile) / 2 * pair_bytes; }
  __device__ float* scales(int tile) const {
    return reinterpret_cast<float*>(pair_of(tile)) + tile % 2 * kTileRows;
  }
  __device__ char* codes(int tile, int group) const {
    return pair_of(tile) + kScaleBytes + size_t(2 * group + tile % 2) * kTileBytes;
  }
};

class ByteWeights {
 public:
  ByteWeights(Context& context, const PackedView& weights);

  int tiles() const { return tiles_; }

  // Converts as many tiles as the scratch holds, for a product with the prompt rows of `x`.
  //
  // If `gated`, row 4t + 2a + c of each sixteen moves to 8a + 2t + c. A thread of the GEMM then has
  // the gates and ups of two neighbouring columns, as a GroupShare wants them.
  ByteSlab convert(int first_tile, const OperandView& x, bool gated) const;

 private:
  struct Scratch;

  Context& context_;
  const PackedView& weights_;
  Scratch& scratch_;
  int tiles_ = 0;
  size_t pair_bytes_;
  int slab_pairs_;
  DeviceArray<half> factors_;  // bring each row's largest packed weight to the top code
};

}  // namespace lockstep::cuda
