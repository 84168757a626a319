// A KV head's share of a page on the split route, laid out so that 16-byte loads are MMA operands.
//
// It holds the keys' strips and the values' strips and, in Q8, then the scales of each. In K3V8 the
// keys and their scales are those of rotated_keys.cuh, and come first.
//
//            strips                         a row is                   a column is
//   keys     [token / 16][index / 32]       token % 16                 index % 32
//   values   [index / 16][token / 32]       index % 16, evens first    token % 32
//
// Each of four warps reads a quarter of the strips: 16 of the keys, and a quarter of each value.
#pragma once

#include "backends/cuda/attention/rotated_keys.cuh"
#include "backends/cuda/attention/strip.cuh"

namespace lockstep::cuda::attention {

template <int kHeadSize, KvFormat kFormat>
struct Page {
  static constexpr bool kRotated = kFormat == KvFormat::kK3V8;
  static constexpr bool kQ8 = kFormat != KvFormat::kF16;  // the values, and keys unless rotated

  using Strip = attention::Strip<kQ8 ? KvFormat::kQ8 : KvFormat::kF16>;
  using Number = typename Strip::Number;

  static constexpr int kWordNumbers = sizeof(uint32_t) / sizeof(Number);
  static constexpr int kSize = kHeadSize;
  static constexpr int kGroups = kSize / kKvGroup;  // also the strips of a warp, of either kind
  static constexpr int kStripsBytes = kWarps * kGroups * Strip::kBytes;
  static constexpr int kValues = kRotated ? RotatedKeys::kBytes : kStripsBytes;
  // [token / 16][token % 8][group][token / 8 % 2]
  static constexpr int kKeyScales = kValues + kStripsBytes;
  // [group][token]
  static constexpr int kValueScales = kKeyScales + (kRotated ? 0 : kGroups * kPageTokens * 2);

  __device__ static uint16_t& scale(const Place& place, bool values, int group) {
    const unsigned token = place.token;
    const int key_place = ((token / 16 * 8 + token % 8) * kGroups + group) * 2 + token / 8 % 2;
    const int offset =
        values ? kValueScales + (group * kPageTokens + token) * 2 : kKeyScales + key_place * 2;
    return *reinterpret_cast<uint16_t*>(place.page + offset);
  }

  // Value `index` of a group.
  __device__ static Number& number(const Place& place, bool values, int group, unsigned index) {
    const unsigned token = place.token;
    const int row = values ? index % 16 / 2 + index % 2 * 8 : token % 16;
    const int column = values ? token % 32 : index;
    const int strip =
        values ? group * 4 + index / 16 * 2 + token / 32 : token / 16 * kGroups + group;
    return *reinterpret_cast<Number*>(place.page + (values ? kValues : 0) + strip * Strip::kBytes +
                                      Strip::offset(row, column));
  }

  // A warp stores a head. Lane l has value l of each group, and stores the scale of group l.
  // Another Layout puts the same numbers and scales in other places.
  template <class Layout = Page>
  __device__ static void store(const Place& place, bool values, const float (&head)[kGroups]) {
    if constexpr (kRotated) {
      if (!values) return RotatedKeys::store(place, head);
    }
    const int lane = lane_index();
    half scales[kGroups] = {};
    if constexpr (kQ8) {
      half own{};
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        // Rows that do not see a value weigh it by zero, so its scale must be finite.
        const float largest = largest_in_warp(fabsf(head[group]));
        scales[group] = q8_scale(values ? fminf(largest, 127 * 65504.0F) : largest);
        if (lane == group) own = scales[group];
      }
      if (lane < kGroups) Layout::scale(place, values, lane) = __half_as_ushort(own);
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      Layout::number(place, values, group, lane) = Strip::encode(head[group], scales[group]);
    }
  }

  // A warp copies a head. Each thread reads just what it would write in store().
  template <class Layout = Page>
  __device__ static void copy(const Place& from, const Place& to, bool values) {
    if (kRotated && !values) return RotatedKeys::copy(from, to);
    const int lane = lane_index();
    const bool has_scale = kQ8 && lane < kGroups;
    const uint16_t own = has_scale ? Layout::scale(from, values, lane) : 0;
    Number numbers[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      numbers[group] = Layout::number(from, values, group, lane);
    if (has_scale) Layout::scale(to, values, lane) = own;
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      Layout::number(to, values, group, lane) = numbers[group];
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

using RotatedPage = Page<rotated_keys::kSize, KvFormat::kK3V8>;

// Calls `visit` with the Page of a shape that the split route admits.
template <class Visit>
auto visit_page(const AttentionShape& shape, const Visit& visit) {
  if (shape.format == KvFormat::kK3V8) return visit(RotatedPage{});
  const auto of_size = [&]<int kSize>() {
    return shape.format == KvFormat::kQ8 ? visit(Page<kSize, KvFormat::kQ8>{})
                                         : visit(Page<kSize, KvFormat::kF16>{});
  };
  if (shape.head_size == 64) return of_size.template operator()<64>();
  if (shape.head_size == 128) return of_size.template operator()<128>();
  return of_size.template operator()<256>();
}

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

  // Replaces a token with one from another page.
  __device__ void lay(int token, const Place& from) {
    if (token / 16 != warp_index() || token % 8 != lane_index() / 4) return;
    const bool lower = token % 16 >= 8;
#pragma unroll
    for (int group = 0; group < Page::kGroups; ++group) {
#pragma unroll
      for (int column = 0; column < 8; column += Page::kWordNumbers) {
        const uint32_t word = reinterpret_cast<const uint32_t&>(
            Page::number(from, false, group, lane_index() % 4 * 8 + column));
        uint32_t& upper_word = strips[group].word(false, column);
        uint32_t& lower_word = strips[group].word(true, column);
        upper_word = lower ? upper_word : word;
        lower_word = lower ? word : lower_word;
      }
      if constexpr (Page::kQ8)
        insert(scales.pairs[group], 0, lower, Page::scale(from, false, group));
    }
  }

  __device__ float2 scale(int group) const {
    if constexpr (Page::kQ8) return __half22float2(as_half2(scales.pairs[group]));
    return {1, 1};
  }
};

template <>
struct Keys<RotatedPage> : RotatedKeys {};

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

  // Replaces a token with one from another page.
  __device__ void lay(int token, const Place& from) {
    const int first_band = warp_index() * kBands;
    const int own = lane_index() % 4 * 8;
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const int index = (first_band + band) * 16 + lane_index() / 4 * 2 + lower;
        const auto number = Page::number(from, true, index / kKvGroup, index % kKvGroup);
#pragma unroll
        for (int i = 0; i < 16; i += Page::kWordNumbers) {
          insert(strips[band][i / 8].word(lower, i % 8), i / 8 * 32 + own + i % 8, token, number);
        }
      }
    }
    if constexpr (Page::kQ8) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const uint16_t scale = Page::scale(from, true, first_band / 2 + group);
#pragma unroll
        for (int run = 0; run < 2; ++run) {
          insert(scales[group][run].x, run * 32 + own, token, scale);
          insert(scales[group][run].y, run * 32 + own + 2, token, scale);
          insert(scales[group][run].z, run * 32 + own + 4, token, scale);
          insert(scales[group][run].w, run * 32 + own + 6, token, scale);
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
