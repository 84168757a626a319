// The 8-bit GEMM's pipeline.
//
// A block multiplies 128 tokens by two tiles of weights, and a cluster's two blocks share those.
// The tokens are the MMA's rows, so a thread needs only two scales for a group. A warp group takes
// 64 tokens. For each group of columns and tile it starts a fresh sum, and adds that, scaled, to
// its FP32 totals while the other warp group has the tensor cores.
#pragma once

#include "backends/cuda/overlap.cuh"
#include "backends/cuda/projection/byte_epilogues.cuh"
#include "backends/cuda/projection/prefill_rings.cuh"

namespace lockstep::cuda {

inline constexpr int kByteTokens = OperandBytes::kRowMultiple;
inline constexpr int kByteThreads = 3 * kGroupThreads;

// The two warp groups start their MMAs by turns. Left alone they could fall into step, and then
// both rescale while the tensor cores stand idle.
class Turns {
 public:
  __device__ void init() {
    for (Barrier& each : passed_to_) each.init(kGroupThreads / kWarpSize);
  }
  // `parity` is that of the turns that the warp group has had.
  __device__ void take(int warp_group, int parity) {
    passed_to_[warp_group].wait(parity ^ warp_group ^ 1);
  }
  __device__ void pass(int warp_group) {
    if (threadIdx.x % kWarpSize == 0) passed_to_[1 - warp_group].arrive();
  }

 private:
  Barrier passed_to_[2];
};

// A ring of weights for the cluster, and beside each stage the block's own tokens.
class ByteStages {
 public:
  // Of the first tile, and of the block's first token.
  struct Descriptors {
    uint64_t weights, tokens;
  };

  __device__ void init() {
    weights_.init();
    for (Barrier& each : tokens_full_) each.init(1);
  }

  __device__ void fill(unsigned use, const void* weights, const void* tokens) {
    weights_.fill(use, weights, 2 * ByteSlab::kTileBytes);
    bulk_copy(tokens_[use % kStages], tokens, sizeof tokens_[0], tokens_full_[use % kStages],
              Eviction::kNormal);
  }
  __device__ void close(unsigned uses) { weights_.close(uses); }

  __device__ Descriptors acquire(unsigned use) {
    tokens_full_[use % kStages].wait(use / kStages % 2);
    return {describe(weights_.acquire(use)), describe(tokens_[use % kStages])};
  }
  __device__ void release(unsigned use) { weights_.release(use); }

 private:
  static constexpr int kStages = 4;

  __device__ static uint64_t describe(const char* matrix) {
    return matrix_descriptor(shared_address(matrix), ByteView::offset_in_group(0, 16),
                             ByteView::offset_in_group(8, 0));
  }

  alignas(128) char tokens_[kStages][kByteTokens * ByteView::kGroup];
  alignas(128) InputRing<2 * ByteSlab::kTileBytes, kStages> weights_;
  Barrier tokens_full_[kStages];
};

struct ByteMemory {
  ByteStages stages;
  Turns turns;
};

#if LOCKSTEP_HOPPER

// clang-format off
#define LOCKSTEP_BYTE_OUTPUT(i) , "=r"(d[i])
#define LOCKSTEP_BYTE_UPDATE(i) , "+r"(d[i])
#define LOCKSTEP_BYTE_MMA(tail, first, REST)                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {%0"                \
               LOCKSTEP_SUMS_128(LOCKSTEP_SUM_NAME) "}, %64, %65, " tail ";"          \
               : first(d[0]) LOCKSTEP_SUMS_128(REST) : "l"(a), "l"(b))

// d[64 x 128] = a[64 x 32] b[32 x 128], added to d unless kFresh.
template <bool kFresh>
__device__ inline void byte_mma(uint32_t (&d)[64], uint64_t a, uint64_t b) {
  if constexpr (kFresh) LOCKSTEP_BYTE_MMA("0", "=r", LOCKSTEP_BYTE_OUTPUT);
  if constexpr (!kFresh) LOCKSTEP_BYTE_MMA("1", "+r", LOCKSTEP_BYTE_UPDATE);
}
// clang-format on

// Brings four tokens' share of the residual into L2 for each of a tile's last groups.
__device__ inline void prefetch_residual(const ByteGemm& gemm, int token, int tile, int group) {
  const RowsView& rows = gemm.epilogue.rows;
  if (gemm.epilogue.kind != Epilogue::Kind::kResidual || rows.width % 4 != 0) return;
  const int first = 4 * (gemm.groups - 1 - group);
#pragma unroll 1
  for (int i = first; i < min(first + 4, min(kByteTokens, gemm.tokens - token)); ++i) {
    bulk_prefetch_to_l2(rows.row(gemm.x.first_row + token + i) + tile * kTileRows,
                        sizeof(float) * min(2 * kTileRows, rows.width - tile * kTileRows));
  }
}

__device__ inline void request_bytes(const ByteGemm& gemm, ByteMemory& memory) {
  unsigned use = 0;
  gemm.schedule.for_each([&](const TileTask& task) {
    const int token = task.tile * kByteTokens, tile = task.first_token;
#pragma unroll 1
    for (int group = 0; group < gemm.groups; ++group, ++use) {
      memory.stages.fill(use, gemm.slab.codes(tile, group), gemm.x.codes_of(token, group));
      prefetch_residual(gemm, token, tile, group);
    }
  });
  memory.stages.close(use);
}

// The products of 64 tokens and one tile, over one group.
__device__ inline void start_group(uint32_t (&part)[64], uint64_t tokens, uint64_t weights) {
  constexpr int kStep = ByteView::offset_in_group(0, 32) / 16;
  group_fence();
  byte_mma<true>(part, tokens, weights);
#pragma unroll
  for (int k = 1; k < 4; ++k) byte_mma<false>(part, tokens + k * kStep, weights + k * kStep);
  group_commit();
}

__device__ inline void add_scaled(ByteSums& sums, uint32_t (&part)[64], float2 scales) {
#pragma unroll
  for (int i = 0; i < 64; ++i) {
    pin(part[i]);
    const float value = __int2float_rn(part[i]);
    sums[i] = fmaf(value, i % 4 < 2 ? scales.x : scales.y, sums[i]);
    pin(sums[i]);
  }
}

// The next group's scales and stage are fetched while MMAs are in flight.
__device__ inline void multiply_bytes(const ByteGemm& gemm, ByteMemory& memory, int warp_group) {
  const int own_tokens = ByteView::offset_in_group(64, 0) / 16 * warp_group;
  unsigned use = 0;
  gemm.schedule.for_each([&](const TileTask& task) {
    const int token =
        task.tile * kByteTokens + threadIdx.x / kWarpSize * 16 + threadIdx.x % kWarpSize / 4;
    const float* from = gemm.x.scales + token;
    float2 next{from[0], from[8]};
    ByteStages::Descriptors stage = memory.stages.acquire(use);
    ByteSums sums[2] = {};
#pragma unroll 1
    for (const unsigned end = use + gemm.groups; use != end; ++use) {
      const float2 scales = next;
      const bool last = use + 1 == end;
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        uint32_t part[64];
        memory.turns.take(warp_group, which);
        start_group(part, stage.tokens + own_tokens,
                    stage.weights + which * ByteSlab::kTileBytes / 16);
        memory.turns.pass(warp_group);
        if (which == 0) {
          from += last ? 0 : gemm.x.row_capacity;
          next = {from[0], from[8]};
        }
        if (which == 1 && !last) stage = memory.stages.acquire(use + 1);
        group_wait<0>();
        if (which == 1) memory.stages.release(use);
        add_scaled(sums[which], part, scales);
      }
    }
    if (task.repeated) return;
    const ByteFinisher finisher(gemm, token);
    finisher.finish(sums, task.first_token);
    if (gemm.rotation) finisher.rotate(task.first_token);
  });
}

#endif

static __global__ void __launch_bounds__(kByteThreads, 1)
    byte_gemm(const __grid_constant__ ByteGemm gemm) {
#if LOCKSTEP_HOPPER
  extern __shared__ ByteMemory byte_memory[];
  ByteMemory& memory = byte_memory[0];
  if (threadIdx.x == 0) {
    memory.stages.init();
    memory.turns.init();
    fence_copy_engine();
  }
  __syncwarp();
  sync_cluster();
  allow_next_kernel();
  await_previous_kernel();

  const int warp_group = __shfl_sync(kWholeWarp, threadIdx.x / kGroupThreads, 0);
  if (warp_group == 2) {
    lower_registers<40>();
    if (threadIdx.x == 2 * kGroupThreads) request_bytes(gemm, memory);
  } else {
    raise_registers<232>();
    multiply_bytes(gemm, memory, warp_group);
  }
#endif
}

}  // namespace lockstep::cuda
