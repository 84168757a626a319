// Packed weights for kernels that take them straight from memory to registers, 128 columns at a
// time.
#pragma once

#include "backends/cuda/projection/gemm_pipeline.cuh"

namespace lockstep::cuda {

inline constexpr int kSlabRows = kTileRows / kTileWarps;
inline constexpr int kGroupSteps = 8;  // MMAs in 128 columns

// Calls use(step, a) with the operand of each of a group's MMAs, in order. `thread` counts over the
// tile's warps. The type is not rotated.
template <class Use>
__device__ __forceinline__ void convert_group(DType type, const char* tile, unsigned group,
                                              int thread, const Use& use) {
  visit_format(type, [&]<class Format>(Format) __attribute__((always_inline)) {
    if constexpr (!std::is_same_v<Format, Mq4Format>) {
      constexpr int kParts = Format::kParts / 2;
      const char* unit = tile + group / 2 * Format::kUnitBytes;
      const char* parts = unit + Format::kHeaderBytes + group % 2 * kParts * Format::kPartBytes;
      const Header header = Format::load_header(unit, thread);
      auto codes = Format::load_codes(parts, thread);
      const auto scales = group % 2 == 0 ? Format::scales(header, 0) : Format::scales(header, 1);
#pragma unroll
      for (int step = 0; step < kGroupSteps; ++step) {
        if (step == Format::kSteps) codes = Format::load_codes(parts + Format::kPartBytes, thread);
        uint32_t a[4];
        convert_step<Format>(codes, scales, step % Format::kSteps, a);
        use(step, a);
      }
    }
  });
}

}  // namespace lockstep::cuda
