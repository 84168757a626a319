// W x with the instructions of sm_80, in two divisions of the work that give the same bits: those
// of the stream GEMM, whose cuts they keep.
#include <algorithm>

#include "backends/cuda/card.h"
#include "backends/cuda/projection/gemm_epilogues.cuh"
#include "backends/cuda/projection/gemm_partials.cuh"
#include "backends/cuda/projection/multiplier.h"
#include "backends/cuda/projection/warp_pipeline.cuh"

namespace lockstep::cuda {
namespace {

// A batch is kMostWarpTokens tokens. Blocks that run together cover a band of batches, and as many
// tiles as that leaves, so that both operands come mostly from L2, even a small one.
constexpr int kBandBatches = 8;

struct WarpMemory {
  char ring[kWarpRingBytes];
  float token_scales[kMostWarpTokens];
};
static_assert(sizeof(WarpMemory) <= kAmpereSharedBytes);

#if __CUDA_ARCH__ >= 800
// The pipeline's first barrier makes them visible.
template <int N>
__device__ void find_token_scales(const Gemm& gemm, int first_token, WarpMemory& memory) {
  if (threadIdx.x < N) memory.token_scales[threadIdx.x] = gemm.x.scale(first_token + threadIdx.x);
}

// The first cut after a unit.
__device__ int cut_after(const PackedView& weights, int unit) {
  int low = 0, high = weights.blocks;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    (weights.cuts[middle] > unit ? high : low) = middle;
  }
  return high;
}

__device__ float2 row_scales_of(const PackedView& weights, int tile) {
  return reinterpret_cast<const float2*>(weights.row_scales + tile * kTileRows)[threadIdx.x / 4];
}
#endif

// A block multiplies its run of units, and the one that holds a tile's first units adds the others'
// sums. It waits only for blocks that started before it, which send before they wait themselves.
template <int N>
__global__ void __launch_bounds__(kTileThreads, 1)
    by_runs_kernel(const __grid_constant__ Gemm gemm) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) char bytes[];
  auto& memory = *reinterpret_cast<WarpMemory*>(bytes);
  allow_next_kernel();
  await_previous_kernel();

  const PackedView& weights = gemm.weights;
  const int block = gridDim.x - 1 - blockIdx.x;
  const int begin = weights.cuts[block], end = weights.cuts[block + 1];
  WarpPipeline<N> pipeline(gemm, memory.ring, gemm.first_token, begin, end,
                           weights.largest_stage_bytes[block]);
  const int live = *gemm.live;
  find_token_scales<N>(gemm, gemm.first_token, memory);

  const Partials<N> partials(gemm.partials);
  for (int tile = begin / weights.tile_units; tile * weights.tile_units < end; ++tile) {
    const int tile_begin = tile * weights.tile_units, tile_end = tile_begin + weights.tile_units;
    const Segment& segment = weights.segment_of(tile);
    const float2 row_scales = row_scales_of(weights, tile);
    Sums<N> sums = {};
    pipeline.multiply(sums, segment.type, min(end, tile_end) - max(begin, tile_begin));
    if (begin > tile_begin) {
      partials.send(sums, block);
      continue;
    }
    TileFinisher<N> finisher(gemm.epilogue, share_of(segment, tile, gemm.first_token, live));
    int end_block = block + 1;
    while (weights.cuts[end_block] < tile_end) ++end_block;
    partials.add(sums, block + 1, end_block);
    scale_sums<N>(sums, row_scales, memory.token_scales);
    finisher.finish(sums, pipeline.stage());
  }
#endif
}

// A block multiplies a whole tile by a batch, and starts its sums afresh at each cut.
__global__ void __launch_bounds__(kTileThreads, 2)
    by_tiles_kernel(const __grid_constant__ Gemm gemm) {
#if __CUDA_ARCH__ >= 800
  constexpr int N = kMostWarpTokens;
  extern __shared__ __align__(128) char bytes[];
  auto& memory = *reinterpret_cast<WarpMemory*>(bytes);
  allow_next_kernel();
  await_previous_kernel();

  const int first_token = (blockIdx.z * gridDim.x + blockIdx.x) * N, live = *gemm.live;
  if (first_token >= live) return;
  const PackedView& weights = gemm.weights;
  const int tile = blockIdx.y;
  const Segment& segment = weights.segment_of(tile);
  const int begin = tile * weights.tile_units, end = begin + weights.tile_units;
  WarpPipeline<N> pipeline(gemm, memory.ring, first_token, begin, end,
                           segment.header_bytes + segment.part_bytes);
  find_token_scales<N>(gemm, first_token, memory);

  Sums<N> total = {};
  for (int unit = begin, cut = cut_after(weights, begin); unit < end; unit = weights.cuts[cut++]) {
    Sums<N> sums = {};
    pipeline.multiply(sums, segment.type, min(end, weights.cuts[cut]) - unit);
#pragma unroll
    for (int i = 0; i < N / 2; ++i) total[i] += sums[i];
  }
  TileFinisher<N> finisher(gemm.epilogue, share_of(segment, tile, first_token, live));
  scale_sums<N>(total, row_scales_of(weights, tile), memory.token_scales);
  finisher.finish(total, pipeline.stage());
#endif
}

GemmKernel by_runs_for(int tokens) {
  if (tokens <= 8) return by_runs_kernel<8>;
  if (tokens <= 16) return by_runs_kernel<16>;
  return tokens <= 32 ? by_runs_kernel<32> : by_runs_kernel<kMostWarpTokens>;
}

class WarpMultiplier final : public Multiplier {
 public:
  WarpMultiplier(Context& context, const PackedView& weights)
      : context_(context),
        weights_(weights),
        partials_(context.shared<PartialSums>().vectors.data()),
        tiles_(weights.cuts[weights.blocks] / weights.tile_units) {}

  std::string_view route() const override { return Routes::name(Route::kWarpGemm); }

  void multiply(const OperandView& x, RowCount count, const Epilogue& epilogue) const override {
    const auto launch = [&](GemmKernel kernel, dim3 blocks, int first_token) {
      context_.launch(kernel, {blocks, kTileThreads, kSharedBytes},
                      {weights_, x, count.live, first_token, partials_, kSharedBytes, epilogue});
    };
    const int batches = divide_up(count.bound, kMostWarpTokens);
    if (batches > 1 && quicker_by_tiles(batches)) {
      const int bands = divide_up(batches, kBandBatches);
      return launch(by_tiles_kernel, dim3(divide_up(batches, bands), tiles_, bands), 0);
    }
    for (int first = 0; first < count.bound; first += kMostWarpTokens) {
      launch(by_runs_for(count.bound - first), weights_.blocks, first);
    }
  }

 private:
  static constexpr int kSharedBytes = sizeof(WarpMemory);

  // Whole tiles leave multiprocessors idle in their last wave. Runs take a launch for each batch,
  // which with its partial sums costs about as much as two units.
  bool quicker_by_tiles(int batches) const {
    const int waves = divide_up(tiles_ * batches, context_.card().multiprocessors);
    const int run = divide_up(tiles_ * weights_.tile_units, weights_.blocks);
    return waves * weights_.tile_units <= batches * (run + 2);
  }

  Context& context_;
  const PackedView& weights_;
  uint4* partials_;
  int tiles_;
};

}  // namespace

std::unique_ptr<Multiplier> make_warp_multiplier(Context& context, const PackedView& weights) {
  return std::make_unique<WarpMultiplier>(context, weights);
}

}  // namespace lockstep::cuda
