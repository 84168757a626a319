// W x for any number of tokens in one launch, with the bits of gemm_kernel.
//
// A block takes whole tiles of 128 rows x N tokens, one after another. Where gemm_kernel would cut
// a tile between two blocks, it adds its sums to the tile's totals and starts again from zero. Two
// warp groups multiply, one finishes the tile before, and in the fourth a thread fills each ring.
#pragma once

#include "backends/cuda/overlap.cuh"
#include "backends/cuda/projection/gemm_pipeline.cuh"
#include "backends/cuda/projection/prefill_epilogues.cuh"
#include "backends/cuda/projection/prefill_rings.cuh"

namespace lockstep::cuda {

inline constexpr int kPrefillThreads = kTileThreads + 2 * kGroupThreads;

struct PrefillGemm {
  PackedView weights;
  OperandView x;
  const int* live;
  TileSchedule schedule;
  Epilogue epilogue;
};

template <int N>
struct PrefillMemory {
  alignas(128) InputRing<kInputBytes<N>, 4> inputs;
  alignas(128) WeightRing weights;
  alignas(128) TileTotals<N> totals;
};

template <int N>
__device__ inline void request_inputs(const PrefillGemm& gemm, PrefillMemory<N>& memory) {
  const int groups = gemm.weights.tile_units * (kUnitColumns / OperandView::kGroup);
  const size_t stride = gemm.x.offset(0, OperandView::kGroup);
  unsigned uses = 0;
  gemm.schedule.for_each([&](const TileTask& task) {
    const half* next = gemm.x.data + gemm.x.offset(task.first_token, 0);
    const int bytes = task.tokens * kInputBytes<1>;
#pragma unroll 1
    for (int group = 0; group < groups; ++group, next += stride) {
      memory.inputs.fill(uses++, next, bytes);
    }
  });
  memory.inputs.close(uses);
}

// The first cut past a unit.
__device__ inline const int* cut_after(const PackedView& weights, int unit) {
  int low = 0, high = weights.blocks;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    (weights.cuts[middle] > unit ? high : low) = middle;
  }
  return weights.cuts + high;
}

// Two parts are too few to hide a trip to memory, so their weights are brought to L2 beforehand.
__device__ inline void request_weights(const PrefillGemm& gemm, WeightRing& ring) {
  const PackedView& weights = gemm.weights;
  unsigned uses = 0;
  DType type{};
  gemm.schedule.for_each([&](const TileTask& task) {
    const Segment& segment = weights.segment_of(task.tile);
    if (segment.type != type) ring.drain(uses);
    type = segment.type;
    const bool prefetches = !ring.holds_four(segment.header_bytes, segment.part_bytes);
    const int bytes = segment.unit_bytes();
    const char* next =
        segment.data + size_t(task.tile - segment.first_tile) * weights.tile_units * bytes;
    int unit = task.tile * weights.tile_units;
    const int tile_end = unit + weights.tile_units;
    for (const int* cut = cut_after(weights, unit); unit < tile_end; ++cut) {
      const int end = min(*cut, tile_end);
      const UnitRun run{uint32_t(segment.type), end == tile_end, end == tile_end && task.last,
                        uint32_t(end - unit)};
#pragma unroll 1
      for (; unit < end; ++unit, next += bytes) {
        if (prefetches && unit + 1 < tile_end) bulk_prefetch_to_l2(next + bytes, bytes);
        ring.fill(uses, segment, next, run);
      }
    }
  });
}

// A thread of the two warp groups that multiply.
template <int N>
class RunMultiplier {
 public:
  __device__ RunMultiplier(PrefillMemory<N>& memory, int group) : memory_(memory), group_(group) {}

  // A call would make the compiler wait for each MMA.
  __device__ __forceinline__ void multiply_tiles() {
    int totals_parity = 0;
    Sums<N> sums = {};
    UnitRun run;
    do {
      Sums<N> totals = {};
      run = memory_.weights.next_run(parts_);
      visit_format(DType(run.type),
                   [&]<class Format>(Format) { multiply_tile<Format>(run, sums, totals); });
      memory_.totals.put(totals_parity, totals);
    } while (!run.ends_block);
  }

 private:
  static constexpr int kBatch = 4, kGroupSteps = 8, kUnitSteps = 16;
  using Operands = uint32_t[kBatch][4];

  // One batch of steps is converted while the last is multiplied. Nothing is in flight from one
  // unit to the next, or the compiler would set its registers aside for each format. But the next
  // batch is ready by then, and the other warp group fills the gap. `run` goes from the tile's
  // first to its last.
  template <class Format>
  __device__ void multiply_tile(UnitRun& run, Sums<N>& sums, Sums<N>& totals) {
    Header header;
    typename Format::Codes codes;
    Operands operands[2];
    const auto convert = [&](int step) {
      const int part = step / Format::kSteps, first = step % Format::kSteps;
      if (step == 0 && group_ == 1) sync_named(lead_barrier(), kTileThreads);
      if (first == 0) codes = memory_.weights.template take<Format>(parts_, part, header);
      const auto scales = Format::scales(header, part);
      Operands& a = operands[step / kBatch % 2];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) convert_step<Format>(codes, scales, first + i, a[i]);
#pragma unroll
      for (int i = 0; i < 4 * kBatch; ++i) pin(a[i / 4][i % 4]);
    };
    convert(0);
    uint64_t input = acquire_input();
    int units = run.units;
    bool starts_run = true, ends_tile;
#pragma unroll 1
    do {
      const bool ends_run = --units == 0;
      ends_tile = ends_run && run.ends_tile;
#pragma unroll
      for (int step = 0; step < kUnitSteps; step += kBatch) {
        if (step == 0 && group_ == 0) arrive_named(lead_barrier(), kTileThreads);
        issue(sums, operands[step / kBatch % 2], input + step % kGroupSteps * kStepBytes / 16,
              step > 0 || !starts_run);
        group_wait<1>();
        if (step == kGroupSteps) memory_.inputs.release(released_++);
        const int next = (step + kBatch) % kUnitSteps;
        if (next == 0 && ends_tile) break;
        if (next == 0 && ends_run) {
          run = memory_.weights.next_run(parts_);
          units = run.units;
        }
        convert(next);
        if (next % kGroupSteps == 0) input = acquire_input(1);
      }
      group_wait<0>();
#pragma unroll
      for (float& sum : sums) pin(sum);
      memory_.inputs.release(released_++);
      if (ends_run) {
#pragma unroll
        for (int i = 0; i < N / 2; ++i) totals[i] += sums[i];
      }
      starts_run = ends_run;
    } while (!ends_tile);
  }

  // The second group takes a unit once the first begins to multiply it, so that they never pause
  // together. Two barriers suffice, since the ring of weights holds two units at most.
  __device__ int lead_barrier() const { return 1 + (released_ + 1) / 2 % 2; }

  __device__ uint64_t acquire_input(int held = 0) {
    const char* stage = memory_.inputs.acquire(released_ + held);
    return matrix_descriptor(shared_address(stage), kCoreBytes, kEightBytes);
  }

  __device__ static void issue(Sums<N>& sums, const Operands& a, uint64_t input, bool adds) {
    group_fence();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      group_mma<N>(sums, a[i], input + i * kStepBytes / 16, adds || i > 0);
    }
    group_commit();
  }

  PrefillMemory<N>& memory_;
  int group_;
  unsigned released_ = 0;  // stages of activations
  unsigned parts_ = 0;     // of weights
};

template <int N>
__global__ void __launch_bounds__(kPrefillThreads, 1)
    prefill_gemm_kernel(const __grid_constant__ PrefillGemm gemm) {
#if LOCKSTEP_HOPPER
  extern __shared__ __align__(128) char bytes[];
  auto& memory = *reinterpret_cast<PrefillMemory<N>*>(bytes);
  if (threadIdx.x == 0) {
    memory.inputs.init();
    memory.weights.init();
    memory.totals.init();
    fence_copy_engine();
  }
  __syncwarp();
  sync_cluster();
  allow_next_kernel();

  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  if (warp < kTileWarps) {
    raise_registers<192>();
    RunMultiplier<N>(memory, warp / 4).multiply_tiles();
  } else if (warp < kTileWarps + 4) {
    lower_registers<96>();
    await_previous_kernel();
    finish_tiles(gemm.schedule, gemm.epilogue, gemm.weights, gemm.x, *gemm.live, memory.totals);
  } else {
    lower_registers<32>();
    if (threadIdx.x == kPrefillThreads - 2 * kWarpSize) request_weights(gemm, memory.weights);
    await_previous_kernel();
    if (threadIdx.x == kPrefillThreads - kWarpSize) request_inputs(gemm, memory);
  }
#endif
}

}  // namespace lockstep::cuda
