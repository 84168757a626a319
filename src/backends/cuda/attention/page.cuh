// A KV head's share of a page on the split route, laid out so that 16-byte loads are MMA operands.
//
// It holds the keys' strips and the values' strips and, in Q8, then the scales of each. A strip is
// 16 x 32 numbers: the A operands of two m16n8k16 steps. Lane 4g + t has columns 8t to 8t + 7 of
// rows g and g + 8, the first four for the first step. The matching B operands are therefore eight
// consecutive halves.
//
//            strips                         a row is                   a column is
//   keys     [token / 16][index / 32]       token % 16                 index % 32
//   values   [index / 16][token / 32]       index % 16, evens first    token % 32
//
// Each of four warps reads a quarter of the strips: 16 of the keys, and a quarter of each value.
#pragma once

#include "backends/cuda/attention/layer.cuh"
#include "backends/cuda/ptx.cuh"

namespace lockstep::cuda::attention {

inline constexpr int kWarps = 4;

__device__ inline int lane_index() { return threadIdx.x % kWarpSize; }
__device__ inline int warp_index() { return threadIdx.x / kWarpSize; }

template <KvFormat kFormat>
struct Strip;

template <>
struct Strip<KvFormat::kF16> {
  static constexpr int kBytes = 1024;

  uint4 steps[2];

  __device__ static void store(std::byte* strip, int row, int column, float value, half) {
    const int lane = row % 8 * 4 + column / 8;
    const int place = column % 4 / 2 * 4 + row / 8 * 2 + column % 2;
    reinterpret_cast<half*>(strip)[(column % 8 / 4 * kWarpSize + lane) * 8 + place] =
        clamped_half(value);
  }
  __device__ void load(const std::byte* strip) {
    steps[0] = reinterpret_cast<const uint4*>(strip)[lane_index()];
    steps[1] = reinterpret_cast<const uint4*>(strip)[kWarpSize + lane_index()];
  }
  __device__ uint4 operand(int step) const { return steps[step]; }
};

// Codes are stored plus 128. As the low byte of the half 1024, that makes 1152 plus the code.
template <>
struct Strip<KvFormat::kQ8> {
  static constexpr int kBytes = 512;

  uint4 codes;

  __device__ static void store(std::byte* strip, int row, int column, float value, half scale) {
    const int lane = row % 8 * 4 + column / 8;
    strip[lane * 16 + row / 8 * 8 + column % 8] = std::byte(q8_code(value, scale) + 128);
  }
  __device__ void load(const std::byte* strip) {
    codes = reinterpret_cast<const uint4*>(strip)[lane_index()];
  }
  __device__ uint4 operand(int step) const {
    const uint32_t upper = step == 0 ? codes.x : codes.y;
    const uint32_t lower = step == 0 ? codes.z : codes.w;
    return {widen(upper, 0x4140), widen(lower, 0x4140), widen(upper, 0x4342), widen(lower, 0x4342)};
  }

 private:
  __device__ static uint32_t widen(uint32_t word, uint32_t selector) {
    return as_bits(__hsub2(as_half2(permute(word, 0x64, selector)), as_half2(0x64806480)));
  }
};

template <int kHeadSize, KvFormat kFormat>
struct Page {
  using Strip = attention::Strip<kFormat>;

  static constexpr int kSize = kHeadSize;
  static constexpr bool kQ8 = kFormat == KvFormat::kQ8;
  static constexpr int kGroups = kSize / kKvGroup;  // also the strips of a warp, of either kind
  static constexpr int kValues = kWarps * kGroups * Strip::kBytes;
  static constexpr int kKeyScales = 2 * kValues;  // [token / 16][token % 8][group][token / 8 % 2]
  static constexpr int kValueScales = kKeyScales + kGroups * kPageTokens * 2;  // [group][token]

  // A warp stores a head. Lane l has value l of each group.
  __device__ static void store(std::byte* page, int token, bool values,
                               const float (&head)[kGroups]) {
    const int lane = lane_index();
    const int row = values ? lane % 16 / 2 + lane % 2 * 8 : token % 16;
    const int column = values ? token % 32 : lane;
    half scales[kGroups] = {};
    if constexpr (kQ8) {
      half own{};  // lane l stores the scale of group l
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        scales[group] = q8_scale(largest_in_warp(fabsf(head[group])));
        if (lane == group) own = scales[group];
      }
      const int key_place = ((token / 16 * 8 + token % 8) * kGroups + lane) * 2 + token / 8 % 2;
      const int offset =
          values ? kValueScales + (lane * kPageTokens + token) * 2 : kKeyScales + key_place * 2;
      if (lane < kGroups) *reinterpret_cast<half*>(page + offset) = own;
    }
    const int first_strip =
        values ? kWarps * kGroups + lane / 16 * 2 + token / 32 : token / 16 * kGroups;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int strip = first_strip + group * (values ? 4 : 1);
      Strip::store(page + strip * Strip::kBytes, row, column, head[group], scales[group]);
    }
  }

 private:
  // Magnitudes are ordered as their bits are.
  __device__ static float largest_in_warp(float magnitude) {
    uint32_t bits;
    asm volatile("redux.sync.max.u32 %0, %1, 0xFFFFFFFF;"
                 : "=r"(bits)
                 : "r"(__float_as_uint(magnitude)));
    return __uint_as_float(bits);
  }
};

// A warp's 16 keys of a page.
template <class Page>
struct Keys {
  // Of this lane's keys g and g + 8.
  struct alignas(Page::kGroups >= 4 ? 16 : 8) Scales {
    uint32_t pairs[Page::kGroups];
  };

  typename Page::Strip strips[Page::kGroups];
  Scales scales;

  __device__ void load(const std::byte* page) {
#pragma unroll
    for (int i = 0; i < Page::kGroups; ++i) {
      strips[i].load(page + (warp_index() * Page::kGroups + i) * Page::Strip::kBytes);
    }
    if constexpr (Page::kQ8) {
      scales = reinterpret_cast<const Scales*>(page + Page::kKeyScales)[threadIdx.x / 4];
    }
  }

  __device__ float2 scale(int group) const {
    if constexpr (Page::kQ8) return __half22float2(as_half2(scales.pairs[group]));
    return {1, 1};
  }
};

// A warp's quarter of each value of a page, in bands of 16 indices. A run is 32 tokens.
template <class Page>
struct Values {
  static constexpr int kBands = Page::kSize / kWarps / 16;
  static constexpr int kGroups = divide_up(kBands, 2);

  typename Page::Strip strips[kBands][2];
  uint4 scales[kGroups][2];  // of this lane's eight tokens in each run

  __device__ void load(const std::byte* page) {
    const int first_band = warp_index() * kBands;
#pragma unroll
    for (int run = 0; run < 2; ++run) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        strips[band][run].load(page + Page::kValues +
                               ((first_band + band) * 2 + run) * Page::Strip::kBytes);
      }
      if constexpr (Page::kQ8) {
        const auto* stored = reinterpret_cast<const uint4*>(page + Page::kValueScales);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          scales[group][run] = stored[(first_band / 2 + group) * 8 + run * 4 + lane_index() % 4];
        }
      }
    }
  }

  // Zeroes the tokens from `count` on. A weight of zero would not remove a stale NaN.
  __device__ void keep_first(int count) {
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const int kept = count - run * 32 - lane_index() % 4 * 8;
      const auto mask = [&](int pair) {
        return (2 * pair < kept ? 0xFFFFU : 0U) | (2 * pair + 1 < kept ? 0xFFFF0000U : 0U);
      };
      const auto keep = [&](uint4& words, int x, int y, int z, int w) {
        words = {words.x & mask(x), words.y & mask(y), words.z & mask(z), words.w & mask(w)};
      };
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        if constexpr (Page::kQ8) {
          keep(scales[band / 2][run], 0, 1, 2, 3);
        } else {
          keep(strips[band][run].steps[0], 0, 0, 1, 1);
          keep(strips[band][run].steps[1], 2, 2, 3, 3);
        }
      }
    }
  }

  // A value's scale varies along the summed axis, so it goes into the other operand.
  __device__ uint4 scaled(uint4 weights, int band, int run) const {
    if constexpr (Page::kQ8) {
      const auto times = [](uint32_t a, uint32_t b) {
        return as_bits(__hmul2(as_half2(a), as_half2(b)));
      };
      const uint4& by = scales[band / 2][run];
      return {times(weights.x, by.x), times(weights.y, by.y), times(weights.z, by.z),
              times(weights.w, by.w)};
    }
    return weights;
  }
};

// sums += strip x columns, where lane 4g + t brings rows 8t to 8t + 7 of column g. It holds the
// sums of rows g (the first two) and g + 8, in columns 2t and 2t + 1.
template <class Strip>
__device__ void multiply(float (&sums)[4], const Strip& strip, uint4 columns) {
  const uint4 first = strip.operand(0);
  const uint4 second = strip.operand(1);
  warp_mma(sums, {first.x, first.y, first.z, first.w}, columns.x, columns.y);
  warp_mma(sums, {second.x, second.y, second.z, second.w}, columns.z, columns.w);
}

// Starts bringing a page into L2. One warp calls it.
__device__ inline void prefetch_page(const std::byte* page, int bytes) {
  const size_t address = __cvta_generic_to_global(page);
#if __CUDA_ARCH__ >= 900
  if (lane_index() == 0) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
  }
#else
  for (int offset = lane_index() * 128; offset < bytes; offset += kWarpSize * 128) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address + offset));
  }
#endif
}

}  // namespace lockstep::cuda::attention
