// The order in which the blocks of a prefill GEMM take the tiles of a product.
//
// Two blocks form a cluster, and multiply neighbouring tiles of weights by the same tokens. The
// tokens are taken in bands. The clusters that run together cover one band and a few tiles of
// weights, so both come from memory once for many readers.
#pragma once

#include "base/numbers.h"

namespace lockstep::cuda {

inline constexpr int kClusterBlocks = 2;

struct TileTask {
  int tile;
  bool repeated;  // it is the other block's tile too, so nothing comes of it here
  int first_token, tokens;
  bool last;  // of this block
};

class TileSchedule {
 public:
  // The tokens' counts are multiples of 8.
  TileSchedule(int tiles, int first_token, int end_token, int tile_tokens, int multiprocessors)
      : tiles_(tiles),
        first_token_(first_token),
        end_token_(end_token),
        tile_tokens_(tile_tokens),
        pairs_(divide_up(tiles, kClusterBlocks)),
        token_tiles_(divide_up(end_token - first_token, tile_tokens)),
        waves_(divide_up(pairs_ * token_tiles_, multiprocessors / kClusterBlocks)) {}

  // The most tasks that a block has, and the fewest blocks with which that holds.
  int waves() const { return waves_; }
  int blocks() const { return kClusterBlocks * divide_up(pairs_ * token_tiles_, waves_); }

  __device__ static int rank() { return blockIdx.x % kClusterBlocks; }

  // Calls visit(task) for each task of this block. There is at least one.
  template <class Visit>
  __device__ void for_each(const Visit& visit) const {
    const unsigned clusters = gridDim.x / kClusterBlocks, count = pairs_ * token_tiles_;
#pragma unroll 1
    for (unsigned index = blockIdx.x / kClusterBlocks; index < count; index += clusters) {
      const unsigned band_start = index / (kBand * pairs_) * kBand;
      const unsigned band = min(kBand, token_tiles_ - band_start);
      const unsigned in_band = index - band_start * pairs_;
      const int tile = in_band / band * kClusterBlocks + rank();
      const int first = first_token_ + (band_start + in_band % band) * tile_tokens_;
      visit(TileTask{min(tile, tiles_ - 1), tile >= tiles_, first,
                     min(tile_tokens_, end_token_ - first), index + clusters >= count});
    }
  }

 private:
  static constexpr unsigned kBand = 8;  // tiles of tokens

  int tiles_, first_token_, end_token_, tile_tokens_;
  int pairs_, token_tiles_, waves_;
};

}  // namespace lockstep::cuda
