// One KV head's part of a page, in each format. Keys lie as [half page][dimension][token] and
// values as [group][token][dimension], so that each is the right-hand side of a FloatProduct.
#if defined(LOCKSTEP_CPU_KV_PAGE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_CPU_KV_PAGE_INL_H
#undef LOCKSTEP_CPU_KV_PAGE_INL_H
#else
#define LOCKSTEP_CPU_KV_PAGE_INL_H
#endif

#include <algorithm>
#include <cstring>

#include "backends/cpu/kernels/float_product-inl.h"
#include "backends/cpu/kernels/rotated_keys-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

static_assert(kKvGroup == kStrip && kPageTokens == 2 * kStrip);

constexpr int kMaxHeadSize = 256;
constexpr size_t kMaxHeadBytes = sizeof(uint16_t) * 2 * kPageTokens * kMaxHeadSize;  // of a page
constexpr float kLargestF16 = 65504;

// NaN becomes finite too, since rows that do not see a value weigh it by zero.
inline uint16_t clamped_f16(float value) {
  return float_to_f16(std::max(-kLargestF16, std::min(kLargestF16, value)));
}

// Where a value lies among a head's keys, or among its values.
constexpr int key_place(int size, int token, int dimension) {
  return (token / kStrip * size + dimension) * kStrip + token % kStrip;
}
constexpr int value_place(int token, int dimension) {
  return (dimension / kStrip * kPageTokens + token) * kStrip + dimension % kStrip;
}

// Runs of kLength numbers, which begin `pitch` apart.
template <int kLength, class Number>
void copy_runs(const Number* from, int runs, int pitch, Number* to) {
  for (int i = 0; i < runs; ++i)
    std::memcpy(to + i * pitch, from + i * pitch, kLength * sizeof *to);
}

class F16Page {
 public:
  F16Page(std::byte* data, int size)
      : size_(size),
        keys_(reinterpret_cast<uint16_t*>(data)),
        values_(keys_ + kPageTokens * size) {}

  void put(int token, const float* key, const float* value) const {
    for (int i = 0; i < size_; ++i) {
      keys_[key_place(size_, token, i)] = clamped_f16(key[i]);
      values_[value_place(token, i)] = clamped_f16(value[i]);
    }
  }

  // The tokens lie in one half of each page.
  template <int kTokens = 1>
  void copy(int token, const F16Page& from, int from_token) const {
    copy_runs<kTokens>(from.keys_ + key_place(size_, from_token, 0), size_, kStrip,
                       keys_ + key_place(size_, token, 0));
    copy_runs<kTokens * kStrip>(from.values_ + value_place(from_token, 0), size_ / kStrip,
                                value_place(0, kStrip), values_ + value_place(token, 0));
  }

  void add_scores(const FloatProduct& product, int first_token, int rows) const {
    add_product(product, source(keys_ + key_place(size_, first_token, 0)), rows);
  }

  void add_values(const FloatProduct& product, int first_dimension, int rows) const {
    add_product(product, source(values_ + value_place(0, first_dimension)), rows);
  }

 private:
  static PlainSource<BlockF16> source(const uint16_t* first) {
    return {reinterpret_cast<const Tile<BlockF16>*>(first)};
  }

  int size_;
  uint16_t* keys_;
  uint16_t* values_;
};

// A head's keys, or its values. The scales follow the codes: the keys' in the keys' order, with a
// group for a dimension, and the values' as [group][token].
template <bool kKeys>
class Q8Plane {
 public:
  Q8Plane(std::byte* data, int size)
      : size_(size),
        groups_(size / kKvGroup),
        codes_(reinterpret_cast<int8_t*>(data)),
        scales_(reinterpret_cast<uint16_t*>(codes_ + kPageTokens * size)) {}

  std::byte* end() const { return reinterpret_cast<std::byte*>(scales_ + kPageTokens * groups_); }

  void put(int token, const float* head) const {
    for (int group = 0; group < groups_; ++group) {
      const int first = group * kKvGroup;
      int8_t codes[kKvGroup];
      scale_at(token, group) = encode(head + first, codes);
      for (int i = 0; i < kKvGroup; ++i) code_at(token, first + i) = codes[i];
    }
  }

  template <int kTokens>
  void copy(int token, const Q8Plane& from, int from_token) const {
    constexpr int kTogether = kKeys ? 1 : kStrip;  // dimensions of a token
    constexpr int kPitch = kKeys ? kStrip : kPageTokens;
    copy_runs<kTokens * kTogether>(&from.code_at(from_token, 0), size_ / kTogether,
                                   kPitch * kTogether, &code_at(token, 0));
    copy_runs<kTokens>(&from.scale_at(from_token, 0), groups_, kPitch, &scale_at(token, 0));
  }

  // Over the strip that begins at token `first` of the keys, or at dimension `first` of the values.
  void add(const FloatProduct& product, int first, int rows) const {
    const int token = kKeys ? first : 0;
    const int dimension = kKeys ? 0 : first;
    const uint16_t* stored = &scale_at(token, dimension / kKvGroup);
    alignas(64) float scales[kMaxHeadSize];
    for (int i = 0; i < (kKeys ? size_ : kPageTokens); i += kLanes) {
      store(load_f16(stored + i), scales + i);
    }
    add_product(product, Source{&code_at(token, dimension), scales}, rows);
  }

 private:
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

  int8_t& code_at(int token, int dimension) const {
    return codes_[kKeys ? key_place(size_, token, dimension) : value_place(token, dimension)];
  }
  uint16_t& scale_at(int token, int group) const {
    return scales_[kKeys ? key_place(groups_, token, group) : group * kPageTokens + token];
  }

  // Returns the scale.
  static uint16_t encode(const float* group, int8_t* codes) {
    const uint16_t bits = clamped_f16(largest_magnitude(group) / 127);
    const Floats scale = splat(bits == 0 ? kInfinity : f16_to_float(bits));
    for (int i = 0; i < kKvGroup; i += kLanes) {
      const Floats code = hn::Clamp(hn::Div(load(group + i), scale), splat(-127), splat(127));
      store_codes(hn::NearestInt(code), codes + i);
    }
    return bits;
  }

  int size_;
  int groups_;
  int8_t* codes_;
  uint16_t* scales_;
};

template <class Keys>
class PageWithQ8Values {
 public:
  PageWithQ8Values(std::byte* data, int size) : keys_(data, size), values_(keys_.end(), size) {}

  void put(int token, const float* key, const float* value) const {
    keys_.put(token, key);
    values_.put(token, value);
  }

  template <int kTokens = 1>
  void copy(int token, const PageWithQ8Values& from, int from_token) const {
    keys_.template copy<kTokens>(token, from.keys_, from_token);
    values_.template copy<kTokens>(token, from.values_, from_token);
  }

  void add_scores(const FloatProduct& product, int first_token, int rows) const {
    keys_.add(product, first_token, rows);
  }

  void add_values(const FloatProduct& product, int first_dimension, int rows) const {
    values_.add(product, first_dimension, rows);
  }

 private:
  Keys keys_;
  Q8Plane<false> values_;
};

using Q8Page = PageWithQ8Values<Q8Plane<true>>;
using K3V8Page = PageWithQ8Values<RotatedKeys>;

inline std::span<std::byte> head_of_page(const AttentionShape& shape, std::byte* pages, int page,
                                         int kv_head) {
  const size_t bytes = (shape.page_bytes() - shape.indexer.page_bytes()) / shape.kv_heads;
  return {pages + page * shape.page_bytes() + kv_head * bytes, bytes};
}

inline std::span<std::byte> bytes_at(const AttentionLayer& layer, const Lane& lane, int position,
                                     int kv_head) {
  return head_of_page(layer.spec.shape, layer.pages.get(), lane.pages[position / kPageTokens],
                      kv_head);
}

template <class Page>
Page page_at(const AttentionLayer& layer, const Lane& lane, int position, int kv_head) {
  return {bytes_at(layer, lane, position, kv_head).data(), layer.spec.shape.head_size};
}

template <class Page>
Page log_of(const AttentionLayer& layer, const Lane& lane, int kv_head) {
  const AttentionShape& shape = layer.spec.shape;
  return {head_of_page(shape, layer.logs.get(), lane.slot, kv_head).data(), shape.head_size};
}

// The path of a lane's row if it lies off the trunk, and otherwise none.
inline RowSet logged_path(const Lane& lane, int row) {
  return row < lane.tree.trunk(lane.rows) ? 0 : lane.tree.path(row);
}

// Calls visit(row, position) for the rows of a path that lie in the log.
template <class Visit>
void for_each_logged(RowSet path, int root_position, const Visit& visit) {
  for (int depth = 1; path != 0; ++depth, path &= path - 1) {
    if (const int row = std::countr_zero(path); row != depth) visit(row, root_position + depth);
  }
}

// Copies to `page`, which begins at position `start`, the logged rows of a path that lie in it.
template <class Page>
void lay_path(const Page& log, RowSet path, int root_position, const Page& page, int start) {
  for_each_logged(path, root_position - start, [&](int row, int token) {
    if (token >= 0 && token < kPageTokens) page.copy(token, log, row);
  });
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
