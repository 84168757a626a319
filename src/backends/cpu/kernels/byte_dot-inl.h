// Exact dot products of unsigned levels with signed codes, which Highway lacks. This is the only
// code that names instructions.
#if defined(LOCKSTEP_CPU_BYTE_DOT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_CPU_BYTE_DOT_INL_H
#undef LOCKSTEP_CPU_BYTE_DOT_INL_H
#else
#define LOCKSTEP_CPU_BYTE_DOT_INL_H
#endif

#include <cstring>

#include "backends/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

HWY_INLINE Words splat_quad(const int8_t* codes) {
  float quad = 0;  // as a float, the broadcast is a plain load
  std::memcpy(&quad, codes, sizeof quad);
  return hn::BitCast(kU32, splat(quad));
}

// ByteDot holds kCount quads of levels below 2^kBits, with a row of weights in each lane. Called
// with 4 x kCount codes within +-127, it gives each row's dot product with them.
#if HWY_TARGET == HWY_AVX3

template <int kBits, int kCount>
class ByteDot {
 public:
  HWY_INLINE void set(int quad, Words levels) { levels_[quad] = levels; }

  HWY_INLINE Ints operator()(const int8_t* codes) const {
    Ints sums = hn::Zero(kI32);
    LOCKSTEP_UNROLL
    for (int i = 0; i < kCount; ++i) {
      // Highway's target with VNNI asks for extensions that the first processors with it lack.
      asm("vpdpbusd %2, %1, %0"
          : "+v"(sums.raw)
          : "v"(levels_[i].raw), "v"(splat_quad(codes + 4 * i).raw));
    }
    return sums;
  }

 private:
  Words levels_[kCount];
};

#else

// pair_products adds the products of two neighbouring bytes, in 16 bits. pair_sums adds two
// neighbouring results, times a factor, in 32.
#if HWY_TARGET == HWY_AVX2

HWY_INLINE Shorts pair_products(Words levels, Words codes) {
  return Shorts{_mm256_maddubs_epi16(levels.raw, codes.raw)};
}

HWY_INLINE Ints pair_sums(Shorts pairs, int16_t factor) {
  return Ints{_mm256_madd_epi16(pairs.raw, hn::Set(kI16, factor).raw)};
}

#else

HWY_INLINE Shorts pair_products(Words levels, Words codes) {
  const Shorts a = hn::BitCast(kI16, levels);
  const Shorts b = hn::BitCast(kI16, codes);
  return hn::Add(hn::Mul(hn::And(a, hn::Set(kI16, 0xFF)), hn::ShiftRight<8>(hn::ShiftLeft<8>(b))),
                 hn::Mul(hn::ShiftRight<8>(a), hn::ShiftRight<8>(b)));
}

HWY_INLINE Ints pair_sums(Shorts pairs, int16_t factor) {
  const Ints both = hn::BitCast(kI32, pairs);
  const Ints sums = hn::Add(hn::ShiftRight<16>(hn::ShiftLeft<16>(both)), hn::ShiftRight<16>(both));
  return hn::Mul(sums, hn::Set(kI32, factor));
}

#endif

template <int kBits, int kCount>
class ByteDot {
 public:
  HWY_INLINE void set(int quad, Words levels) { levels_[quad] = levels; }

  HWY_INLINE Ints operator()(const int8_t* codes) const {
    constexpr int kRun = 128 >> kBits;  // quads whose pairs add up within 16 bits
    Ints sums = hn::Zero(kI32);
    LOCKSTEP_UNROLL
    for (int first = 0; first < kCount; first += kRun) {
      Shorts pairs = hn::Zero(kI16);
      LOCKSTEP_UNROLL
      for (int i = first; i < first + kRun; ++i) {
        pairs = hn::Add(pairs, pair_products(levels_[i], splat_quad(codes + 4 * i)));
      }
      sums = hn::Add(sums, pair_sums(pairs, 1));
    }
    return sums;
  }

 private:
  Words levels_[kCount];
};

// A single pair of 8-bit products can overflow 16 bits, so each nibble is multiplied on its own.
template <int kCount>
class ByteDot<8, kCount> {
 public:
  HWY_INLINE void set(int quad, Words levels) {
    const Words nibbles = hn::Set(kU32, 0x0F0F0F0F);
    low_[quad] = hn::And(levels, nibbles);
    high_[quad] = hn::And(hn::ShiftRight<4>(levels), nibbles);
  }

  HWY_INLINE Ints operator()(const int8_t* codes) const {
    Shorts low = hn::Zero(kI16);
    Shorts high = hn::Zero(kI16);
    LOCKSTEP_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const Words quad = splat_quad(codes + 4 * i);
      low = hn::Add(low, pair_products(low_[i], quad));
      high = hn::Add(high, pair_products(high_[i], quad));
    }
    return hn::Add(pair_sums(low, 1), pair_sums(high, 16));
  }

 private:
  Words low_[kCount];
  Words high_[kCount];
};

#endif

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
