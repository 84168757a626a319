// W x on tensor cores, for up to 128 tokens a launch, with the weights as the wide operand.
//
// Each block multiplies its run of units. The block that holds a tile's first units reaches them
// last, so it adds the other blocks' partial sums, in K order, and hands the tile to the epilogue.
//
// An epilogue has:
//   kLargeRing               see ring_limit()
//   prepare<N>(tile)         starts the loads that finish() needs, and returns their results
//   finish<N>(tile, prepared, values)
#pragma once

#include <algorithm>

#include "backends/cuda/projection/gemm_partials.cuh"
#include "backends/cuda/projection/packed_matrix.cuh"

namespace lockstep::cuda {

// Eight warps multiply, one requests the copies, and one finds the tokens' scales.
inline constexpr int kGemmThreads = kTileThreads + 2 * kWarpSize;

struct Gemm {
  PackedView weights;
  OperandView x;
  const int* live;
  int first_token;
  uint4* partials;
  int stages, stage_bytes;
};

// What a thread of an epilogue finishes: two neighbouring rows of W, for some of the tokens.
struct TileShare {
  int tile;
  int output;       // of the first of the two rows
  int end_output;   // rows from here on are padding
  int first_token;  // of the launch
  int live;         // tokens from here on are padding
  float* scratch;   // shared memory: a float for each warp and token

  // The token of the values 4j + c and 4j + 2 + c, where i = 2j + c.
  __device__ int token(int i) const {
    return first_token + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
  }
  __device__ static float2 pair(const float* values, int i) {
    return {values[i / 2 * 4 + i % 2], values[i / 2 * 4 + i % 2 + 2]};
  }
};

template <int N>
struct alignas(128) GemmControl {
  RingBarriers ring;
  Barrier scaled;
  alignas(8) float token_scales[N];
  float scratch[kTileWarps * N];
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
}

template <int N, class Epilogue>
__device__ inline void multiply_tiles(const Gemm& gemm, const Epilogue& epilogue,
                                      GemmControl<N>& control, Ring ring, int tile_units,
                                      int block) {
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
    visit_format(segment.type, [&]<class Format>(Format) {
      UnitMultiplier<Format, N>(ring, sums).multiply(units);
    });
    await_previous_kernel();
    if (!holds_start) {
      partials.send(sums, block);
      continue;
    }

    const TileShare share{tile,
                          segment.first_output + (tile - segment.first_tile) * kTileRows + row,
                          segment.first_output + segment.outputs,
                          gemm.first_token,
                          live,
                          control.scratch};
    const auto prepared = epilogue.template prepare<N>(share);
    int end_block = block + 1;
    while (weights.cuts[end_block] < tile_end) ++end_block;
    partials.add(sums, block + 1, end_block);

    control.scaled.wait(0);
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const float token_scale = control.token_scales[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2];
      sums[i] = __fmul_rn(sums[i] * (i & 2 ? row_scales.y : row_scales.x), token_scale);
    }
    epilogue.template finish<N>(share, prepared, sums);
  }
}

// Up to 64 tokens two blocks fit on a multiprocessor, so the next kernel's block fills its ring
// while this one works.
template <int N, int kColumns, class Epilogue>
__global__ void __launch_bounds__(kGemmThreads, N <= 64 ? 2 : 1)
    gemm_kernel(const __grid_constant__ Gemm gemm, const __grid_constant__ Epilogue epilogue) {
#if LOCKSTEP_HOPPER
  extern __shared__ __align__(128) char memory[];
  auto& control = *reinterpret_cast<GemmControl<N>*>(memory);
  if (threadIdx.x < gemm.stages) {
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
  const Ring ring{control.ring, memory + sizeof control, gemm.stages, gemm.stage_bytes};
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  if (warp < kTileWarps) {
    multiply_tiles<N>(gemm, epilogue, control, ring, tile_units, block);
  } else if (warp > kTileWarps) {
    await_previous_kernel();
    for (int token = threadIdx.x % kWarpSize; token < N; token += kWarpSize) {
      control.token_scales[token] = gemm.x.scale(gemm.first_token + token);
    }
    control.scaled.arrive();
  } else if (threadIdx.x % kWarpSize == 0) {
    request_stages<N>(gemm, ring, tile_units, gemm.weights.cuts[block],
                      gemm.weights.cuts[block + 1]);
  }
#endif
}

// The shared memory that a block takes. Two blocks of one launch must never share a multiprocessor,
// or it ends far later than the others. So the epilogue that follows a small kernel, and finds
// whole multiprocessors free, takes more than half; the others follow it, and take the rest.
template <int N, class Epilogue>
int ring_limit(const Card& card) {
  constexpr int kReservedPerBlock = 1024, kTilt = 2048;
  if (N > 64) return card.shared_bytes;
  return (card.shared_bytes - kReservedPerBlock) / 2 + (Epilogue::kLargeRing ? kTilt : -kTilt);
}

template <int N, int kColumns, class Epilogue>
void launch_gemm(Context& context, Gemm gemm, const Epilogue& epilogue) {
  const int shared_bytes = ring_limit<N, Epilogue>(context.card());
  gemm.stage_bytes = kInputBytes<N> + gemm.weights.largest_stage_bytes;
  gemm.stages =
      std::min<int>(kMaxStages, (shared_bytes - sizeof(GemmControl<N>)) / gemm.stage_bytes);
  context.launch(gemm_kernel<N, kColumns, Epilogue>,
                 {dim3(gemm.weights.blocks), kGemmThreads, shared_bytes}, gemm, epilogue);
}

template <int kColumns, class Epilogue>
void launch_gemms(Context& context, Gemm gemm, int tokens, const Epilogue& epilogue) {
  if (tokens <= 8) return launch_gemm<8, kColumns>(context, gemm, epilogue);
  if (tokens <= 16) return launch_gemm<16, kColumns>(context, gemm, epilogue);
  if (tokens <= 32) return launch_gemm<32, kColumns>(context, gemm, epilogue);
  if (tokens <= 64) return launch_gemm<64, kColumns>(context, gemm, epilogue);
  for (; gemm.first_token < tokens; gemm.first_token += 128) {
    launch_gemm<128, kColumns>(context, gemm, epilogue);
  }
}

template <int... kFixedColumns, class Epilogue>
void PackedMatrix::launch(const OperandView& x, RowCount count, const Epilogue& epilogue) const {
  const Gemm gemm{view_, x, count.live, 0, partials_};
  auto launcher = launch_gemms<0, Epilogue>;
  if (fixed_columns_) {
    ((launcher = x.width == kFixedColumns ? launch_gemms<kFixedColumns, Epilogue> : launcher), ...);
  }
  launcher(context_, gemm, count.bound, epilogue);
}

}  // namespace lockstep::cuda
