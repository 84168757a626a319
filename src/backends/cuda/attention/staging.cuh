// A page's keys and values in FP16, for kernels that cannot read the cache's own formats.
#pragma once

#include "backends/cuda/attention/page.cuh"

namespace lockstep::cuda::attention {

inline constexpr int kStagingThreads = kWarps * kWarpSize;
// Quantised values reach past FP16's range, so all are staged as much smaller as an operand's.
inline constexpr float kValueShrink = OperandView::kShrink;

template <class Map>
__device__ uint4 map_pairs(uint4 eight, const Map& map) {
  return {as_bits(map(as_half2(eight.x))), as_bits(map(as_half2(eight.y))),
          as_bits(map(as_half2(eight.z))), as_bits(map(as_half2(eight.w)))};
}

// Keeps NaN.
__device__ inline half2 without_infinities(half2 pair) {
#if __CUDA_ARCH__ >= 800
  pair = __hmax2_nan(__hmin2_nan(pair, __float2half2_rn(65504)), __float2half2_rn(-65504));
#endif
  return pair;
}

// This lane's eight numbers of a strip's row g + 8 x `lower`.
template <class Strip>
__device__ uint4 strip_row(const Strip& strip, bool lower) {
  const uint4 first = strip.operand(0);
  const uint4 second = strip.operand(1);
  return lower ? uint4{first.y, first.w, second.y, second.w}
               : uint4{first.x, first.z, second.x, second.z};
}

// A block of kStagingThreads decodes one KV head's share of a page. Tokens from `count` on come out
// as zeros. Both callbacks get eight halves in each uint4:
//
//   store_key(token, index, eight)          of one key, from `index` on
//   store_values(token, index, even, odd)   of the tokens from `token` on, at `index` and the next
template <class Page, class StoreKey, class StoreValues>
__device__ void decode_page(const std::byte* page, int count, const StoreKey& store_key,
                            const StoreValues& store_values) {
  const int quad = lane_index() / 4;
  const int own = lane_index() % 4 * 8;
  Keys<Page> keys;
  Values<Page> values;
  keys.load(page);
  values.load(page);

#pragma unroll
  for (int i = 0; i < 2 * Page::kGroups; ++i) {
    const int group = i / 2;
    const bool lower = i % 2 == 1;
    const int token = warp_index() * 16 + lower * 8 + quad;
    const float scale = lower ? keys.scale(group).y : keys.scale(group).x;
    const uint4 eight = map_pairs(strip_row(keys.strips[group], lower), [&](half2 pair) {
      return without_infinities(
          __floats2half2_rn(__low2float(pair) * scale, __high2float(pair) * scale));
    });
    store_key(token, group * kKvGroup + own, token < count ? eight : uint4{});
  }

  if (count < kPageTokens) values.keep_first(count);
#pragma unroll
  for (int i = 0; i < 2 * Values<Page>::kBands; ++i) {
    const int band = i / 2;
    const int run = i % 2;
    const auto decoded = [&](bool odd) {
      const uint4 shrunk = map_pairs(strip_row(values.strips[band][run], odd), [](half2 pair) {
        return __hmul2(pair, __float2half2_rn(kValueShrink));
      });
      return map_pairs(values.scaled(shrunk, band, run),
                       [](half2 pair) { return without_infinities(pair); });
    };
    store_values(run * 32 + own, (warp_index() * Values<Page>::kBands + band) * 16 + 2 * quad,
                 decoded(false), decoded(true));
  }
}

}  // namespace lockstep::cuda::attention
