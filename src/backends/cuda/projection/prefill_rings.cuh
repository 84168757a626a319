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
  uint32_t type : 11;
  uint32_t ends_tile : 1, ends_block : 1;
  uint32_t units : 19;
};
static_assert(uint32_t(DType::kMQ4V2) < 1 << 11);

// Room for four parts of the types up to IQ4_XS's size, or for two of any other. A part is released
// as soon as it is in registers. Each thread counts its `uses` of parts from the start of the
// kernel.
class WeightRing {
 public:
  __host__ __device__ static constexpr bool holds_four(int header_bytes, int part_bytes) {
    return 2 * header_bytes + 4 * part_bytes <= kBytes;
  }

  __device__ void init() {
    for (int slot = 0; slot < kSlots; ++slot) {
      full_[slot].init(1);
      empty_[slot].init(kTileThreads);
    }
  }

  // Parts of two types lie in different places, so they must not share the ring.
  __device__ void drain(unsigned uses) { await_release(uses - 1); }

  __device__ void fill(unsigned& uses, const Segment& segment, const char* unit, UnitRun run) {
    const int header_bytes = segment.header_bytes, part_bytes = segment.part_bytes;
#pragma unroll 1
    for (int part = 0; part < segment.parts; ++part, ++uses) {
      const int bytes = part_bytes + (part == 0 ? header_bytes : 0);
      await_release(uses - (holds_four(header_bytes, part_bytes) ? 4 : 2));
      if (part == 0) runs_[uses / 2 % 2] = run;
      bulk_copy(place(uses, part, header_bytes, part_bytes), unit, bytes, full_[uses % kSlots],
                Eviction::kNormal);
      unit += bytes;
    }
  }

  // The run that the next unit belongs to.
  __device__ UnitRun next_run(unsigned uses) {
    full_[uses % kSlots].wait(uses / kSlots % 2);
    return runs_[uses / 2 % 2];
  }

  // Part 0 also sets the header.
  template <class Format>
  __device__ typename Format::Codes take(unsigned& uses, int part, Header& header) {
    static_assert(Format::kHeaderBytes + 2 * Format::kPartBytes <= kBytes);
    const char* from = place(uses, part, Format::kHeaderBytes, Format::kPartBytes);
    full_[uses % kSlots].wait(uses / kSlots % 2);
    if (part == 0) header = Format::load_header(from, threadIdx.x);
    const auto codes =
        Format::load_codes(from + (part == 0 ? Format::kHeaderBytes : 0), threadIdx.x);
    fence_copy_engine();  // or the arrival could overtake a load in flight
    empty_[uses % kSlots].arrive();
    ++uses;
    return codes;
  }

 private:
  static constexpr int kSlots = 4, kBytes = 2 * Iq4XsFormat::kUnitBytes;

  __device__ char* place(unsigned use, int part, int header_bytes, int part_bytes) {
    const int pair = holds_four(header_bytes, part_bytes) ? use / 2 % 2 : 0;
    return parts_ + pair * (kBytes / 2) + part % 2 * (header_bytes + part_bytes);
  }
  // The four uses before the first count as released.
  __device__ void await_release(unsigned use) { empty_[use % kSlots].wait(use / kSlots % 2); }

  char parts_[kBytes];
  Barrier full_[kSlots], empty_[kSlots];
  UnitRun runs_[2];
};

}  // namespace lockstep::cuda
