// A page's keys in K3V8 (ops/rotated_keys.h). A code is kept as its level's sign and the rank of
// its magnitude, since the narrowest vectors can look up only four values. Words lie as [half
// page][word][token]: the ranks', then the signs'. The gammas follow.
#if defined(LOCKSTEP_CPU_ROTATED_KEYS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_CPU_ROTATED_KEYS_INL_H
#undef LOCKSTEP_CPU_ROTATED_KEYS_INL_H
#else
#define LOCKSTEP_CPU_ROTATED_KEYS_INL_H
#endif

#include "backends/cpu/kernels/float_product-inl.h"
#include "ops/rotated_keys.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

class RotatedKeys {
 public:
  RotatedKeys(std::byte* data, int /*size*/)
      : words_(reinterpret_cast<uint32_t*>(data)),
        gammas_(reinterpret_cast<float*>(words_ + kPageTokens * kWords)) {}

  std::byte* end() const { return reinterpret_cast<std::byte*>(gammas_ + kPageTokens); }

  // The key is rotated already.
  void put(int token, const float* key) const {
    const float length = std::sqrt(dot(key, key, kSize));
    uint32_t words[kWords] = {};
    float levels[kSize];
    for (int i = 0; i < kSize; ++i) {
      const int code = rotated_keys::code_of(key[i], length);
      const bool negative = code < kRanks;
      levels[i] = rotated_keys::level(code);
      words[i / 16] |= uint32_t(negative ? kRanks - 1 - code : code - kRanks) << i % 16 * 2;
      words[kRankWords + i / 32] |= uint32_t{negative} << i % 32;
    }
    for (int i = 0; i < kWords; ++i) word(token, i) = words[i];
    gammas_[token] = rotated_keys::gamma_of(length, std::sqrt(dot(levels, levels, kSize)));
  }

  template <int kTokens>
  void copy(int token, const RotatedKeys& from, int from_token) const {
    for (int i = 0; i < kWords; ++i)
      std::copy_n(&from.word(from_token, i), kTokens, &word(token, i));
    std::copy_n(from.gammas_ + from_token, kTokens, gammas_ + token);
  }

  void add(const FloatProduct& product, int first_token, int rows) const {
    add_product(product, Source{&word(first_token, 0), gammas_ + first_token}, rows);
  }

 private:
  static constexpr int kSize = rotated_keys::kSize;
  static constexpr int kRanks = rotated_keys::kLevels / 2;
  static constexpr int kRankWords = kSize / 16;
  static constexpr int kWords = rotated_keys::kCodeBytes / sizeof(uint32_t);

  struct Source {
    HWY_INLINE void prefetch(size_t k) const { prefetch_after<1>(words + k * kWords / 8); }

    HWY_INLINE Floats at(size_t k, int column) const {
      alignas(16) static constexpr float kMagnitudes[kRanks] = {
          rotated_keys::level(4), rotated_keys::level(5), rotated_keys::level(6),
          rotated_keys::level(7)};
      const Words ranks = hn::LoadU(kU32, words + k / 16 * kStrip + column);
      const Words signs = hn::LoadU(kU32, words + (kRankWords + k / 32) * kStrip + column);
      const Words rank = hn::And(hn::ShiftRightSame(ranks, k % 16 * 2), hn::Set(kU32, kRanks - 1));
      const Floats magnitude = hn::TableLookupLanes(
          hn::LoadDup128(kF32, kMagnitudes), hn::IndicesFromVec(kF32, hn::BitCast(kI32, rank)));
      const Floats sign = hn::BitCast(kF32, hn::ShiftLeftSame(signs, 31 - k % 32));
      return hn::Mul(hn::CopySignToAbs(magnitude, sign), load(gammas + column));
    }
    HWY_INLINE Pair pair(size_t k, int column) const {
      return {at(k, column), at(k, column + kHalfStrip)};
    }

    const uint32_t* words;
    const float* gammas;
  };

  uint32_t& word(int token, int index) const {
    return words_[(token / kStrip * kWords + index) * kStrip + token % kStrip];
  }

  uint32_t* words_;
  float* gammas_;
};

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
