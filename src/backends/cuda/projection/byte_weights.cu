#include <algorithm>

#include "backends/cuda/hopper.cuh"
#include "backends/cuda/projection/byte_weights.cuh"
#include "backends/cuda/projection/packed_formats.cuh"

namespace lockstep::cuda {
namespace {

constexpr size_t kMostScratchBytes = size_t{176} << 20;  // holds the 27B's gate and up

// A thread's weights in one unit: 16 pairs for each of its two groups and two rows.
struct UnitShare {
  uint32_t pairs[2][2][16];
};

// Hands `use` this thread's weights. It is compiled once for each format.
template <class Use>
__device__ void with_unit(const PackedView& weights, int tile, int unit, const Use& use) {
  const Segment& segment = weights.segment_of(tile);
  visit_format(segment.type, [&]<class Format>(Format) {
    constexpr int kPartPairs = 2 * Format::kSteps;
    const char* from =
        segment.data +
        (size_t(tile - segment.first_tile) * weights.tile_units + unit) * Format::kUnitBytes;
    const Header header = Format::load_header(from, threadIdx.x);
    UnitShare share;
#pragma unroll
    for (int part = 0; part < Format::kParts; ++part) {
      const auto codes =
          Format::load_codes(from + Format::kHeaderBytes + part * Format::kPartBytes, threadIdx.x);
      const auto scales = Format::scales(header, part);
#pragma unroll
      for (int i = 0; i < 2 * kPartPairs; ++i) {
        const int row = i % 2, pair = part * kPartPairs + i / 2;
        share.pairs[pair / 16][row][pair % 16] = Format::pair(codes.rows[row], scales, row, i / 2);
      }
    }
    use(share);
  });
}

// A block takes one tile.
__global__ void __launch_bounds__(kTileThreads)
    find_factors(const __grid_constant__ PackedView weights, half* factors) {
#if LOCKSTEP_HOPPER
  half2 most[2] = {};
  for (int unit = 0; unit < weights.tile_units; ++unit) {
    with_unit(weights, blockIdx.x, unit, [&](const UnitShare& share) {
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        const half2 pair = as_half2(share.pairs[i / 32][i % 2][i / 2 % 16]);
        most[i % 2] = ByteView::larger(most[i % 2], __habs2(pair));
      }
    });
  }
  half2 both = ByteView::larger(__lows2half2(most[0], most[1]), __highs2half2(most[0], most[1]));
  both = ByteView::larger(both, __shfl_xor_sync(kWholeWarp, both, 1));
  both = ByteView::larger(both, __shfl_xor_sync(kWholeWarp, both, 2));
  if (threadIdx.x % 4 < 2) {
    const float largest = threadIdx.x % 2 == 0 ? __low2float(both) : __high2float(both);
    const float factor = ByteView::kTopCode / largest;
    factors[blockIdx.x * kTileRows + threadIdx.x / 4 * 2 + threadIdx.x % 2] =
        __float2half_rd(factor > 65504 ? 65504 : factor);  // NaN stays
  }
#endif
}

#if LOCKSTEP_HOPPER
__device__ uint32_t four_codes(uint32_t first, uint32_t second, half2 factor) {
  const half2 rounder = __float2half2_rn(1536);  // leaves the nearest integer in the low byte
  return permute(as_bits(__hfma2(as_half2(first), factor, rounder)),
                 as_bits(__hfma2(as_half2(second), factor, rounder)), 0x6420);
}
#endif

struct Conversion {
  PackedView weights;
  const half* factors;
  ByteSlab slab;
  bool gated;
  OperandView x;
  int first_row, rows;
};

// A block converts one unit. A thread has eight codes of each of a row's four shares, so it trades
// with its neighbour for sixteen: the even one keeps their first row, and the odd one the second.
__global__ void __launch_bounds__(kTileThreads, 3)
    convert_units(const __grid_constant__ Conversion job) {
#if LOCKSTEP_HOPPER
  allow_next_kernel();
  const int unit = blockIdx.x, tile = job.slab.first_tile + blockIdx.y;
  const half2 factors =
      reinterpret_cast<const half2*>(job.factors + tile * kTileRows)[threadIdx.x / 4];
  uint32_t words[2][2][8];
  with_unit(job.weights, tile, unit, [&](const UnitShare& share) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int group = i / 16, row = i / 8 % 2, word = i % 8;
      const uint32_t* pairs = share.pairs[group][row] + word / 2 + word % 2 * 8;
      words[group][row][word] =
          four_codes(pairs[0], pairs[4], row == 0 ? __low2half2(factors) : __high2half2(factors));
    }
  });
  const bool odd = threadIdx.x % 2 != 0;
  const int row = threadIdx.x / 4 * 2 + odd;
  const int moved = job.gated ? (row & ~14) | (row & 2) << 2 | (row >> 1 & 6) : row;
  await_previous_kernel();  // which may still read the scratch

#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int group = i / 4, t = i % 4;
    uint32_t low[2], high[2];
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      const uint32_t first = words[group][0][2 * t + k], second = words[group][1][2 * t + k];
      const uint32_t traded = __shfl_xor_sync(kWholeWarp, odd ? first : second, 1);
      low[k] = odd ? traded : first;
      high[k] = odd ? second : traded;
    }
    char* to = job.slab.codes(tile, 2 * unit + group) +
               ByteView::offset_in_group(moved, threadIdx.x / 2 % 2 * 16) +
               ByteView::offset_in_group(0, 32 * t);
    *reinterpret_cast<uint4*>(to) = {low[0], low[1], high[0], high[1]};
  }
  if (unit == 0 && threadIdx.x % 4 < 2) {
    job.slab.scales(tile)[moved] = job.weights.row_scales[tile * kTileRows + row] /
                                   (odd ? __high2float(factors) : __low2float(factors));
  }
  if (blockIdx.y == 0) {
    for (int i = unit * kTileThreads + threadIdx.x; i < job.rows; i += gridDim.x * kTileThreads) {
      job.slab.token_scales[i] = job.x.scale(job.first_row + i);
    }
  }
#endif
}

}  // namespace

struct ByteWeights::Scratch {
  explicit Scratch(int rows) : token_scales(round_up(rows, OperandBytes::kRowMultiple)) {}

  DeviceArray<char> slab;
  DeviceArray<float> token_scales;
};

ByteWeights::ByteWeights(Context& context, const PackedView& weights)
    : context_(context),
      weights_(weights),
      scratch_(context.shared<Scratch>(context.capacity().rows)),
      pair_bytes_(ByteSlab::kScaleBytes +
                  size_t{2} * kTileRows * weights.tile_units * kUnitColumns) {
  for (const Segment& segment : weights.segments) tiles_ = std::max(tiles_, segment.end_tile);
  slab_pairs_ = std::clamp<int>(kMostScratchBytes / pair_bytes_, 1, divide_up(tiles_, 2));
  if (scratch_.slab.size() < slab_pairs_ * pair_bytes_) {
    scratch_.slab = {};  // so that the two never exist together
    scratch_.slab = DeviceArray<char>(slab_pairs_ * pair_bytes_);
  }

  factors_ = DeviceArray<half>(size_t(tiles_) * kTileRows);
  find_factors<<<tiles_, kTileThreads, 0, stream()>>>(weights, factors_.data());
  check(cudaGetLastError(), "find the scales of 8-bit weights");
  synchronize();
}

ByteSlab ByteWeights::convert(int first_tile, const OperandView& x, bool gated) const {
  const ByteSlab slab{scratch_.slab.data(), pair_bytes_, first_tile,
                      std::min(first_tile + 2 * slab_pairs_, tiles_), scratch_.token_scales.data()};
  const Prompts prompts = context_.prompts();
  context_.launch(convert_units,
                  {dim3(weights_.tile_units, slab.end_tile - first_tile), kTileThreads},
                  {weights_, factors_.data(), slab, gated, x, prompts.first_row, prompts.rows});
  return slab;
}

}  // namespace lockstep::cuda
