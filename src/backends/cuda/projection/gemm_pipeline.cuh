// The ring of stages through which weights and activations reach a block of the GEMM, and the
// products of what one stage holds.
#pragma once

#include "backends/cuda/hopper.cuh"
#include "backends/cuda/projection/packed_formats.cuh"

namespace lockstep::cuda {

inline constexpr int kMaxStages = 12;

// A stage is 128 columns of N tokens, and then a part of a unit.
template <int N>
inline constexpr int kInputBytes = N * 128 * sizeof(half);

struct RingBarriers {
  Barrier full[kMaxStages];   // waits for two copies
  Barrier empty[kMaxStages];  // waits for every multiplying thread
};

// One thread's place in the ring.
struct Ring {
  RingBarriers& barriers;
  char* memory;
  int stages, stage_bytes;
  int index = 0, parity = 0;

  __device__ char* stage(int stage_index) const { return memory + stage_index * stage_bytes; }
  __device__ char* stage() const { return stage(index); }
  __device__ int previous() const { return (index == 0 ? stages : index) - 1; }
  __device__ void advance() {
    if (++index == stages) index = 0, parity ^= 1;
  }
  __device__ const char* acquire() {
    barriers.full[index].wait(parity);
    return stage();
  }
  // Without the fence the arrival can overtake a load in flight, which then reads the next copy.
  __device__ void release(int stage_index) {
    fence_copy_engine();
    barriers.empty[stage_index].arrive();
  }
};

// Element 4j + 2r + c belongs to the thread's row r and to token 8j + 2(lane % 4) + c.
template <int N>
using Sums = float[N / 2];

// Of the activations in a stage: a core matrix, a step of an MMA, and eight tokens.
inline constexpr int kCoreBytes = 128, kStepBytes = 2 * kCoreBytes, kEightBytes = 16 * kCoreBytes;

// The weights of one of a part's steps, as an operand.
template <class Format, class Scales>
__device__ inline void convert_step(const typename Format::Codes& codes, const Scales& scales,
                                    int step, uint32_t (&a)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    a[i] = Format::pair(codes.rows[i % 2], scales, i % 2, 2 * step + i / 2);
  }
}

// Where a part's activations start in its stage.
template <class Format>
__device__ inline uint32_t input_address(const char* stage, int part) {
  return shared_address(stage) + part * Format::kSteps % 8 * kStepBytes;
}

template <class Format, int N>
__device__ inline void multiply_by_warp(Sums<N>& sums, const typename Format::Codes& codes,
                                        const Header& header, int part, const char* stage) {
  const uint32_t input = input_address<Format>(stage, part);
  const auto scales = Format::scales(header, part);
#pragma unroll
  for (int step = 0; step < Format::kSteps; step += 2) {
    uint32_t a[2][4];
    convert_step<Format>(codes, scales, step, a[0]);
    convert_step<Format>(codes, scales, step + 1, a[1]);
#pragma unroll
    for (int eight = 0; eight < N / 8; ++eight) {
      uint32_t b[4];
      load_matrices(b,
                    input + eight * kEightBytes + step * kStepBytes + threadIdx.x % kWarpSize * 16);
      warp_mma(sums + 4 * eight, a[0], b[0], b[1]);
      warp_mma(sums + 4 * eight, a[1], b[2], b[3]);
    }
  }
}

// Multiplies a run of units with one warp's instructions up to 16 tokens, and with a warp group's
// from there on. Both give the same bits.
template <class Format, int N>
class UnitMultiplier {
 public:
  __device__ UnitMultiplier(Ring& ring, Sums<N>& sums) : ring_(ring), sums_(sums) {}

  // Leaves the last stage for the caller to use and release.
  __device__ __forceinline__ void multiply(int units) {
    if constexpr (N <= 16) {
      by_warps(units);
    } else {
      by_groups(units);
    }
  }

 private:
  using Codes = typename Format::Codes;

  __device__ static Header header_in(const char* stage) {
    return Format::load_header(stage + kInputBytes<N>, threadIdx.x);
  }
  __device__ static Codes codes_in(const char* stage, int part) {
    return Format::load_codes(stage + kInputBytes<N> + (part == 0 ? Format::kHeaderBytes : 0),
                              threadIdx.x);
  }

  // A scheduler has two of these warps, too few to hide a wait. So codes are loaded a stage ahead,
  // and two stages share the fence of their release.
  __device__ __forceinline__ void by_warps(int units) {
    const char* stage = ring_.acquire();
    Header header = header_in(stage);
    Codes codes = codes_in(stage, 0);
#pragma unroll 1
    while (units-- > 0) {
#pragma unroll
      for (int part = 0; part < Format::kParts; ++part) {
        const bool ends_unit = part + 1 == Format::kParts, more = !ends_unit || units > 0;
        const int index = ring_.index;
        ring_.advance();
        const char* next = more ? ring_.acquire() : stage;
        const Header next_header = ends_unit ? header_in(next) : header;
        const Codes next_codes = codes_in(next, ends_unit ? 0 : part + 1);
        multiply_by_warp<Format, N>(sums_, codes, header, part, stage);
        if (part % 2 == 1) {
          ring_.release(held_);
          if (more) ring_.barriers.empty[index].arrive();
        }
        held_ = index, stage = next, header = next_header, codes = next_codes;
      }
    }
  }

  __device__ __forceinline__ void by_groups(int units) {
#pragma unroll 1
    while (true) {
      Header header;
#pragma unroll
      for (int part = 0; part < Format::kParts; ++part) {
        const char* stage = ring_.acquire();
        if (part == 0) header = header_in(stage);
        multiply_by_group(codes_in(stage, part), Format::scales(header, part),
                          input_address<Format>(stage, part), part);
        held_ = ring_.index;
        ring_.advance();
      }
      if (--units == 0) return;
      ring_.release(held_);
    }
  }

  // One batch of steps is converted while the last is multiplied, so a stage is released only
  // after the first batch of the next. Nothing stays in flight from one unit to the next: the
  // compiler would set its registers aside for good, for each format.
  template <class Scales>
  __device__ __forceinline__ void multiply_by_group(const Codes& codes, const Scales& scales,
                                                    uint32_t input, int part) {
    constexpr int kBatch = Format::kSteps / 2;
    const uint64_t b = matrix_descriptor(input, kCoreBytes, kEightBytes);
#pragma unroll
    for (int first = 0; first < Format::kSteps; first += kBatch) {
      uint32_t a[kBatch][4];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) convert_step<Format>(codes, scales, first + i, a[i]);
#pragma unroll
      for (int i = 0; i < 4 * kBatch; ++i) pin(a[i / 4][i % 4]);
      group_fence();
#pragma unroll
      for (int i = 0; i < kBatch; ++i) group_mma<N>(sums_, a[i], b + (first + i) * kStepBytes / 16);
      group_commit();
      group_wait<1>();
      if (first == 0 && part > 0) ring_.release(held_);
    }
    if (part + 1 < Format::kParts) return;
    group_wait<0>();
#pragma unroll
    for (float& sum : sums_) pin(sum);
  }

  Ring& ring_;
  Sums<N>& sums_;
  int held_ = 0;
};

// Whether the kernel for so many tokens has the rare types. Zero columns stands for any.
constexpr bool has_rare_types(int tokens, int fixed_columns) {
  return fixed_columns == 0 && (tokens <= 16 || tokens % 32 == 0);
}

// UnitMultiplier::multiply() in a type's format. Without forced inlining, the compiler optimises
// the loops once more for each level of calls.
template <int N, int kColumns>
__device__ __forceinline__ void multiply_units(Ring& ring, Sums<N>& sums, DType type, int units) {
  visit_format<has_rare_types(N, kColumns)>(
      type, [&]<class Format>(Format) __attribute__((always_inline)) {
        UnitMultiplier<Format, N>(ring, sums).multiply(units);
      });
}

}  // namespace lockstep::cuda
