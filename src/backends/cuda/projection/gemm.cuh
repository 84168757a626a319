// W x on tensor cores, for up to 128 tokens a launch, with the weights as the wide operand.
//
// Each block multiplies its run of units. The block that holds a tile's first units reaches them
// last, so it adds the other blocks' partial sums, in K order, and hands the tile to the epilogue.
#pragma once

#include <bit>

#include "backends/cuda/projection/gemm_epilogues.cuh"
#include "backends/cuda/projection/gemm_partials.cuh"

namespace lockstep::cuda {

struct alignas(128) GemmControl {
  RingBarriers ring;
  Barrier scaled;
  float token_scales[kMostGemmTokens];
};

// Calls visit(weights, bytes, input group) for each stage of a run, until it returns false.
template <class Visit>
__device__ inline void for_each_stage(const PackedView& weights, int tile_units, int begin, int end,
                                      const Visit& visit) {
  for (int unit = begin, tile = begin / tile_units; unit < end; ++tile) {
    const Segment& segment = weights.segment_of(tile);
    const char* next =
        segment.data + size_t(unit - segment.first_tile * tile_units) * segment.unit_bytes();
    const int parts = segment.parts, part_bytes = segment.part_bytes;
    for (const int stop = min(end, (tile + 1) * tile_units); unit < stop; ++unit) {
#pragma unroll 1
      for (int part = 0; part < parts; ++part) {
        const int bytes = part_bytes + (part == 0 ? segment.header_bytes : 0);
        if (!visit(next, bytes, 2 * (unit - tile * tile_units) + (2 * part >= parts))) return;
        next += bytes;
      }
    }
  }
}

template <int N>
__device__ inline void request_stages(const Gemm& gemm, Ring ring, int tile_units, int begin,
                                      int end) {
  const auto request_weights = [](const Ring& at, const char* weights, int bytes) {
    bulk_copy(at.stage() + kInputBytes<N>, weights, bytes, at.barriers.full[at.index],
              Eviction::kFirst);
  };
  // Weights never change, so they fill the ring while the previous kernel still runs.
  Ring early = ring;
  for_each_stage(gemm.weights, tile_units, begin, end, [&](const char* weights, int bytes, int) {
    request_weights(early, weights, bytes);
    early.advance();
    return early.index != 0;
  });
  const char* ahead = nullptr;
  int ahead_bytes = 0;
  if (const Upcoming& next = gemm.upcoming; blockIdx.x < next.blocks) {
    ahead = next.runs[blockIdx.x] + next.skipped;
    ahead_bytes = min(next.bytes, static_cast<int>(next.runs[blockIdx.x + 1] - ahead));
  }
  await_previous_kernel();

  int requested = 0;
  for_each_stage(gemm.weights, tile_units, begin, end,
                 [&](const char* weights, int bytes, int group) {
                   if (requested++ >= ring.stages) {
                     ring.barriers.empty[ring.index].wait(ring.parity ^ 1);
                     request_weights(ring, weights, bytes);
                   }
                   const half* input = gemm.x.data + gemm.x.offset(gemm.first_token, 128 * group);
                   bulk_copy(ring.stage(), input, kInputBytes<N>, ring.barriers.full[ring.index],
                             Eviction::kNormal);
                   ring.advance();
                   return true;
                 });
  if (ahead_bytes > 0) bulk_prefetch_to_l2(ahead, ahead_bytes);
}

template <int N, int kColumns>
__device__ __forceinline__ void multiply_tiles(const Gemm& gemm, GemmControl& control, Ring ring,
                                               int tile_units, int block) {
  const PackedView& weights = gemm.weights;
  const Partials<N> partials(gemm.partials);
  const int end = weights.cuts[block + 1];
  const int live = *gemm.live;
  const int row = threadIdx.x / 4 * 2;
  for (int unit = weights.cuts[block], tile = unit / tile_units; unit < end; ++tile) {
    const Segment& segment = weights.segment_of(tile);
    const bool holds_start = unit == tile * tile_units;
    const int tile_end = (tile + 1) * tile_units;
    const int units = min(end, tile_end) - unit;
    unit += units;
    const float2 row_scales =
        *reinterpret_cast<const float2*>(weights.row_scales + tile * kTileRows + row);

    Sums<N> sums = {};
    multiply_units<N, kColumns>(ring, sums, segment.type, units);
    await_previous_kernel();
    if (!holds_start) {
      ring.release(ring.previous());
      partials.send(sums, block);
      continue;
    }

    TileFinisher<N> finisher(gemm.epilogue, share_of(segment, tile, gemm.first_token, live));
    int end_block = block + 1;
    while (weights.cuts[end_block] < tile_end) ++end_block;
    partials.add(sums, block + 1, end_block);

    control.scaled.wait(0);
    scale_sums<N>(sums, row_scales, control.token_scales);
    finisher.finish(sums, ring.stage(ring.previous()));
    // Unless the warp visibly rejoins, the compiler keeps the main loop out of uniform registers.
    __syncwarp();
    if (unit < end) ring.release(ring.previous());
  }
}

// The tiles that a block finishes: those whose first units it holds.
__device__ inline Pieces finished_tiles(const Gemm& gemm, int tile_units, int block) {
  const int* cuts = gemm.weights.cuts + block;
  return {divide_up(cuts[0], tile_units), divide_up(cuts[1], tile_units),
          gemm.epilogue.tiles_to_a_span()};
}

// After the block's last tile. The warps share the tokens, so that one pass takes them all.
template <int N>
__device__ inline void rotate_tiles(const Gemm& gemm, Pieces tiles) {
  using Span = RotatedSpan<kWarpSize / std::bit_ceil<unsigned>(N / kTileWarps)>;
  const OperandView& out = gemm.epilogue.operand;
  const int row = gemm.first_token + threadIdx.x / kWarpSize * Span::kRows;
  const int end_row = min(gemm.first_token + N, *gemm.live);
  sync_first_threads<kTileThreads>();
  if (row >= end_row) return;
  for_each_completed_span(gemm.rotation, out, row, tiles,
                          [&](int span) { Span(gemm.rotation, out, span, row, end_row).store(); });
}

__device__ inline void prefetch_factors(const Rotation& rotation, Pieces tiles) {
#pragma unroll 1
  for (int tile = tiles.first; tile < tiles.end; ++tile) {
    prefetch_factors(rotation, tile / tiles.to_a_span);
  }
}

// Up to 16 tokens the bound is that of twelve warps, or 80 registers. With more, a block of
// "fused-gdn" would not fit beside this one.
template <int N, int kColumns, bool kRotates>
__global__ void __launch_bounds__(N <= 16 ? 12 * kWarpSize : kGemmThreads,
                                  N <= kMostPairedTokens ? 2 : 1)
    gemm_kernel(const __grid_constant__ Gemm gemm) {
#if LOCKSTEP_HOPPER
  extern __shared__ __align__(128) char memory[];
  auto& control = *reinterpret_cast<GemmControl*>(memory);
  if (threadIdx.x < kMaxStages) {
    control.ring.full[threadIdx.x].init(2);
    control.ring.empty[threadIdx.x].init(kTileThreads);
    if (threadIdx.x == 0) control.scaled.init(kWarpSize);
    fence_copy_engine();
  }
  __syncthreads();
  allow_next_kernel();

  // Counted backwards, a block waits only for blocks that started before it.
  const int block = gridDim.x - 1 - blockIdx.x;
  const int tile_units = kColumns > 0 ? kColumns / kUnitColumns : gemm.weights.tile_units;
  const int stage_bytes = kInputBytes<N> + gemm.weights.largest_stage_bytes[block];
  const int stages = min(kMaxStages, (gemm.shared_bytes - int{sizeof control}) / stage_bytes);
  const Ring ring{control.ring, memory + sizeof control, stages, stage_bytes};
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  if (warp < kTileWarps) {
    multiply_tiles<N, kColumns>(gemm, control, ring, tile_units, block);
    if constexpr (kRotates) {
      if (gemm.rotation) rotate_tiles<N>(gemm, finished_tiles(gemm, tile_units, block));
    }
  } else if (warp > kTileWarps) {
    await_previous_kernel();
    for (int token = threadIdx.x % kWarpSize; token < N; token += kWarpSize) {
      control.token_scales[token] = gemm.x.scale(gemm.first_token + token);
    }
    control.scaled.arrive();
    if (kRotates && gemm.rotation) {
      prefetch_factors(gemm.rotation, finished_tiles(gemm, tile_units, block));
    }
  } else if (threadIdx.x % kWarpSize == 0) {
    request_stages<N>(gemm, ring, tile_units, gemm.weights.cuts[block],
                      gemm.weights.cuts[block + 1]);
  }
#endif
}

// Compiles a kernel for each multiple of 8 from kFirst to kLast.
template <int kFirst, int kLast, int kColumns = 0, bool kRotates = true>
GemmKernel find_gemm(int tokens) {
  if constexpr (kFirst < kLast) {
    if (tokens > kFirst) return find_gemm<kFirst + 8, kLast, kColumns, kRotates>(tokens);
  }
  return gemm_kernel<kFirst, kColumns, (kRotates && kFirst <= kMostRotatedTokens)>;
}

}  // namespace lockstep::cuda
