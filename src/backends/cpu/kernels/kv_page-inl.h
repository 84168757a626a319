// One KV head's part of a page, in each format. Keys lie as [half page][dimension][token] and
// values as [group][token][dimension], so that each is the right-hand side of a FloatProduct.
#if defined(LOCKSTEP_CPU_KV_PAGE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_CPU_KV_PAGE_INL_H
#undef LOCKSTEP_CPU_KV_PAGE_INL_H
#else
#define LOCKSTEP_CPU_KV_PAGE_INL_H
#endif

#include <algorithm>

#include "backends/cpu/kernels/float_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

static_assert(kKvGroup == kStrip && kPageTokens == 2 * kStrip);

constexpr int kMaxHeadSize = 256;
constexpr float kLargestF16 = 65504;

// Where a value lies among a head's keys, or among its values.
constexpr int key_place(int size, int token, int dimension) {
  return (token / kStrip * size + dimension) * kStrip + token % kStrip;
}
constexpr int value_place(int token, int dimension) {
  return (dimension / kStrip * kPageTokens + token) * kStrip + dimension % kStrip;
}

class F16Page {
 public:
  F16Page(std::byte* data, int size)
      : size_(size),
        keys_(reinterpret_cast<uint16_t*>(data)),
        values_(keys_ + kPageTokens * size) {}

  void put(int token, const float* key, const float* value) const {
    for (int i = 0; i < size_; ++i) {
      keys_[key_place(size_, token, i)] = encode(key[i]);
      values_[value_place(token, i)] = encode(value[i]);
    }
  }

  void add_scores(const FloatProduct& product, int first_token, int rows) const {
    add_product(product, source(keys_ + key_place(size_, first_token, 0)), rows);
  }

  void add_values(const FloatProduct& product, int first_dimension, int rows) const {
    add_product(product, source(values_ + value_place(0, first_dimension)), rows);
  }

 private:
  static uint16_t encode(float value) {
    return float_to_f16(std::clamp(value, -kLargestF16, kLargestF16));
  }
  static PlainSource<BlockF16> source(const uint16_t* first) {
    return {reinterpret_cast<const Tile<BlockF16>*>(first)};
  }

  int size_;
  uint16_t* keys_;
  uint16_t* values_;
};

// The scales follow the codes: the keys' in the keys' order, with a group for a dimension, then the
// values' as [group][token].
class Q8Page {
 public:
  Q8Page(std::byte* data, int size)
      : size_(size),
        groups_(size / kKvGroup),
        keys_(reinterpret_cast<int8_t*>(data)),
        values_(keys_ + kPageTokens * size),
        key_scales_(reinterpret_cast<uint16_t*>(values_ + kPageTokens * size)),
        value_scales_(key_scales_ + kPageTokens * groups_) {}

  void put(int token, const float* key, const float* value) const {
    for (int group = 0; group < groups_; ++group) {
      const int first = group * kKvGroup;
      int8_t codes[kKvGroup];
      key_scales_[key_place(groups_, token, group)] = encode(key + first, codes);
      for (int i = 0; i < kKvGroup; ++i) keys_[key_place(size_, token, first + i)] = codes[i];
      value_scales_[group * kPageTokens + token] =
          encode(value + first, values_ + value_place(token, first));
    }
  }

  void add_scores(const FloatProduct& product, int first_token, int rows) const {
    alignas(64) float scales[kMaxHeadSize];
    widen(key_scales_ + key_place(groups_, first_token, 0), size_, scales);
    add_product(product, Source<true>{keys_ + key_place(size_, first_token, 0), scales}, rows);
  }

  void add_values(const FloatProduct& product, int first_dimension, int rows) const {
    alignas(64) float scales[kPageTokens];
    widen(value_scales_ + first_dimension / kKvGroup * kPageTokens, kPageTokens, scales);
    add_product(product, Source<false>{values_ + value_place(0, first_dimension), scales}, rows);
  }

 private:
  template <bool kKeys>
  struct Source {
    HWY_INLINE void prefetch(size_t k) const { prefetch_after<kStrip>(codes + k * kStrip); }

    HWY_INLINE Floats at(size_t k, int column) const {
      const Floats scale = kKeys ? load(scales + k / kKvGroup * kStrip + column) : splat(scales[k]);
      return hn::Mul(load(codes + k * kStrip + column), scale);
    }
    HWY_INLINE Pair pair(size_t k, int column) const {
      return {at(k, column), at(k, column + kHalfStrip)};
    }

    const int8_t* codes;
    const float* scales;
  };

  // Returns the scale.
  static uint16_t encode(const float* group, int8_t* codes) {
    const uint16_t bits = float_to_f16(std::min(largest_magnitude(group) / 127, kLargestF16));
    const Floats scale = splat(bits == 0 ? kInfinity : f16_to_float(bits));
    for (int i = 0; i < kKvGroup; i += kLanes) {
      const Floats code = hn::Clamp(hn::Div(load(group + i), scale), splat(-127), splat(127));
      store_codes(hn::NearestInt(code), codes + i);
    }
    return bits;
  }

  static void widen(const uint16_t* scales, int count, float* out) {
    for (int i = 0; i < count; i += kLanes) store(load_f16(scales + i), out + i);
  }

  int size_;
  int groups_;
  int8_t* keys_;
  int8_t* values_;
  uint16_t* key_scales_;
  uint16_t* value_scales_;
};

template <class Page>
Page page_at(const AttentionLayer& layer, const Lane& lane, int position, int kv_head) {
  const AttentionShape& shape = layer.spec.shape;
  std::byte* page = layer.pages.get() + lane.pages[position / kPageTokens] * shape.page_bytes();
  return {page + kv_head * (shape.page_bytes() / shape.kv_heads), shape.head_size};
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
