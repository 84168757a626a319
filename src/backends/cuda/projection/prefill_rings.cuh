// The rings through which activations and weights reach a block of a prefill GEMM. Each lies in
// shared memory; one thread fills it, and the warps of a tile empty it.
#pragma once

#include "backends/cuda/hopper.cuh"
#include "backends/cuda/projection/packed_formats.cuh"
#include "backends/cuda/projection/packed_matrix.cuh"
#include "backends/cuda/projection/prefill_schedule.cuh"

namespace lockstep::cuda {

// Both blocks of a cluster need the same activations, so each fetches half of a stage for both.
// Uses are counted from the start of the kernel.
template <int kStageBytes, int kStages>
class InputRing {
 public:
  __device__ void init() {
    for (int i = 0; i < kStages; ++i) {
      full_[i].init(1);
      empty_[i].init(kClusterBlocks * kTileWarps);
    }
  }

  // `bytes` is a multiple of 32, and the same in both blocks.
  __device__ void fill(unsigned use, const void* from, int bytes) {
    const int share = bytes / kClusterBlocks, first = TileSchedule::rank() * share;
    await_empty(use);
    full_[use % kStages].expect(bytes);
    multicast_copy(stages_[use % kStages] + first, static_cast<const char*>(from) + first, share,
                   full_[use % kStages], kClusterBlocks);
  }
  // A block must last until the other has made its last arrival here.
  __device__ void close(unsigned uses) {
    for (int i = 0; i < kStages; ++i) await_empty(uses + i);
  }

  __device__ const char* acquire(unsigned use) {
    full_[use % kStages].wait(use / kStages % 2);
    return stages_[use % kStages];
  }
  // For a warp that read the stage through wgmma alone, and has waited for that.
  __device__ void release(unsigned use) {
    const int lane = threadIdx.x % kWarpSize;
    if (lane < kClusterBlocks) empty_[use % kStages].arrive_in(lane);
  }

 private:
  __device__ void await_empty(unsigned use) { empty_[use % kStages].wait(use / kStages % 2 ^ 1); }

  char stages_[kStages][kStageBytes];
  Barrier full_[kStages], empty_[kStages];
};

// Units whose products are summed from zero. The warps that multiply learn all they need from it.
struct UnitRun {
  uint32_t type : 8;
  uint32_t ends_tile : 1, ends_block : 1;
  uint32_t units : 22;
};

// A slot for the even parts of units, and one for the odd. Two suffice, since a part is released as
// soon as it is in registers. Each thread keeps a `parity`, at first zero, that these calls turn.
class WeightRing {
 public:
  __device__ void init() {
    for (int slot = 0; slot < 2; ++slot) {
      full_[slot].init(1);
      empty_[slot].init(kTileWarps);
    }
  }

  __device__ void fill(int& parity, const Segment& segment, const char* unit, UnitRun run) {
#pragma unroll 1
    for (int part = 0; part < segment.parts; ++part) {
      const int slot = part % 2;
      const int bytes = segment.part_bytes + (part == 0 ? segment.header_bytes : 0);
      empty_[slot].wait(parity ^ 1);
      if (part == 0) run_ = run;
      bulk_copy(slots_ + slot * kOddSlot, unit, bytes, full_[slot], Eviction::kNormal);
      unit += bytes;
      parity ^= slot;
    }
  }

  // The run that the next unit belongs to.
  __device__ UnitRun next_run(int parity) {
    full_[0].wait(parity);
    return __builtin_bit_cast(UnitRun,
                              __shfl_sync(kWholeWarp, __builtin_bit_cast(uint32_t, run_), 0));
  }

  // Part 0 also sets the header.
  template <class Format>
  __device__ typename Format::Codes take(int& parity, int part, Header& header) {
    static_assert(Format::kHeaderBytes + Format::kPartBytes <= kOddSlot);
    const int slot = part % 2;
    const char* from = slots_ + slot * kOddSlot;
    full_[slot].wait(parity);
    if (part == 0) header = Format::load_header(from, threadIdx.x);
    const auto codes =
        Format::load_codes(from + (part == 0 ? Format::kHeaderBytes : 0), threadIdx.x);
    fence_copy_engine();  // or the arrival could overtake a load in flight
    __syncwarp();
    if (threadIdx.x % kWarpSize == 0) empty_[slot].arrive();
    parity ^= slot;
    return codes;
  }

 private:
  static constexpr int kOddSlot = Q8Format::kHeaderBytes + Q8Format::kPartBytes;

  char slots_[Q8Format::kUnitBytes];
  Barrier full_[2], empty_[2];
  UnitRun run_;
};

}  // namespace lockstep::cuda
