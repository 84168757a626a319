// Exact dot products of unsigned levels with signed codes, which Highway lacks. This is the only
// code that names instructions.
#if defined(LOCKSTEP_CPU_BYTE_DOT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_CPU_BYTE_DOT_INL_H
#undef LOCKSTEP_CPU_BYTE_DOT_INL_H
#else
#define LOCKSTEP_CPU_BYTE_DOT_INL_H
#endif

#include <algorithm>
#include <cstring>

#include "backends/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

HWY_INLINE Words look_up(Words table, Words codes) {
  return hn::BitCast(kU32, hn::TableLookupBytes(hn::BitCast(kU8, table), hn::BitCast(kU8, codes)));
}

// A ByteDot holds kCount quads of levels below 2^kBits, with a row of weights in each lane. Its
// apply() gives their dot products with the codes of kRows groups, from quad `first` on. With 8
// bits, it gives the bits of the float  kBias + (levels - 128) . codes.
template <int kCount>
struct Levels {
  HWY_INLINE void set(int quad, Words values) { levels[quad] = values; }
  HWY_INLINE void set(int quad, Words table, Words codes) { levels[quad] = look_up(table, codes); }

  Words levels[kCount];
};

#if HWY_TARGET == HWY_AVX3

template <int kBits, int kCount>
struct ByteDot : Levels<kCount> {
  template <int kRows>
  HWY_INLINE void apply(const QuantizedGroup* x, int first, Ints (&sums)[kRows]) const {
    LOCKSTEP_UNROLL
    for (int row = 0; row < kRows; ++row) sums[row] = hn::Set(kI32, kBits == 8 ? x[row].start : 0);
    LOCKSTEP_UNROLL
    for (int i = 0; i < kCount * kRows; ++i) {
      const int quad = i / kRows;
      const auto& codes = reinterpret_cast<const int8_t(*)[4]>(x[i % kRows].codes)[first + quad];
      // Highway's target with VNNI asks for extensions that the first processors with it lack.
      asm("vpdpbusd %2%{1to16%}, %1, %0"
          : "+v"(sums[i % kRows].raw)
          : "v"(this->levels[quad].raw), "m"(codes));
    }
  }
};

#else

HWY_INLINE Words splat_quad(const QuantizedGroup& x, int quad) {
  float bits = 0;  // as a float, the broadcast is a plain load
  std::memcpy(&bits, x.codes + 4 * quad, sizeof bits);
  return hn::BitCast(kU32, splat(bits));
}

// add_pairs adds the products of two neighbouring bytes, in 16 bits. widen adds two neighbouring
// sums, times a factor, in 32.
#if HWY_TARGET == HWY_AVX2

HWY_INLINE void add_pairs(Words levels, Words codes, Shorts& pairs) {
  pairs = hn::Add(pairs, Shorts{_mm256_maddubs_epi16(levels.raw, codes.raw)});
  asm("" : "+x"(pairs.raw));  // or GCC multiplies everything first, and runs out of registers
}

HWY_INLINE Ints widen(Shorts pairs, int16_t factor) {
  return Ints{_mm256_madd_epi16(pairs.raw, hn::Set(kI16, factor).raw)};
}

#else

HWY_INLINE void add_pairs(Words levels, Words codes, Shorts& pairs) {
  const Shorts a = hn::BitCast(kI16, levels);
  const Shorts b = hn::BitCast(kI16, codes);
  const Shorts even =
      hn::Mul(hn::And(a, hn::Set(kI16, 0xFF)), hn::ShiftRight<8>(hn::ShiftLeft<8>(b)));
  const Shorts odd = hn::Mul(hn::ShiftRight<8>(a), hn::ShiftRight<8>(b));
  pairs = hn::Add(pairs, hn::Add(even, odd));
}

HWY_INLINE Ints widen(Shorts pairs, int16_t factor) {
  const Ints both = hn::BitCast(kI32, pairs);
  const Ints sums = hn::Add(hn::ShiftRight<16>(hn::ShiftLeft<16>(both)), hn::ShiftRight<16>(both));
  return hn::Mul(sums, hn::Set(kI32, factor));
}

#endif

template <int kBits, int kCount>
struct ByteDot : Levels<kCount> {
  template <int kRows>
  HWY_INLINE void apply(const QuantizedGroup* x, int first, Ints (&sums)[kRows]) const {
    constexpr int kRun = std::min(kCount, 128 >> kBits);  // quads whose pairs add up within 16 bits
    LOCKSTEP_UNROLL
    for (int row = 0; row < kRows; ++row) {
      sums[row] = hn::Zero(kI32);
      LOCKSTEP_UNROLL
      for (int start = 0; start < kCount; start += kRun) {
        Shorts pairs = hn::Zero(kI16);
        LOCKSTEP_UNROLL
        for (int quad = start; quad < start + kRun; ++quad) {
          add_pairs(this->levels[quad], splat_quad(x[row], first + quad), pairs);
        }
        sums[row] = hn::Add(sums[row], widen(pairs, 1));
      }
    }
  }
};

// A single pair of 8-bit products can overflow 16 bits, so each nibble is multiplied on its own.
template <int kCount>
class ByteDot<8, kCount> {
 public:
  HWY_INLINE void set(int quad, Words values) {
    low_.set(quad, nibbles(values));
    high_.set(quad, nibbles(hn::ShiftRight<4>(values)));
  }
  HWY_INLINE void set(int quad, Words table, Words codes) {
    low_.set(quad, nibbles(table), codes);
    high_.set(quad, nibbles(hn::ShiftRight<4>(table)), codes);
  }

  template <int kRows>
  HWY_INLINE void apply(const QuantizedGroup* x, int first, Ints (&sums)[kRows]) const {
    Shorts low[kRows];
    Shorts high[kRows];
    LOCKSTEP_UNROLL
    for (int row = 0; row < kRows; ++row) low[row] = high[row] = hn::Zero(kI16);
    LOCKSTEP_UNROLL
    for (int i = 0; i < kCount * kRows; ++i) {
      const int quad = i / kRows;
      const Words codes = splat_quad(x[i % kRows], first + quad);
      add_pairs(low_.levels[quad], codes, low[i % kRows]);
      add_pairs(high_.levels[quad], codes, high[i % kRows]);
    }
    LOCKSTEP_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Ints dots = hn::Add(widen(low[row], 1), widen(high[row], 16));
      sums[row] = hn::Add(dots, hn::Set(kI32, x[row].start));
    }
  }

 private:
  static HWY_INLINE Words nibbles(Words bytes) { return hn::And(bytes, hn::Set(kU32, 0x0F0F0F0F)); }

  Levels<kCount> low_;
  Levels<kCount> high_;
};

#endif

#ifdef __aarch64__

// With Arm's dot product extension, for which Highway has no target. It takes signed bytes, so
// 8-bit levels lose 128 on the way in.
template <int kBits, int kCount>
struct SignedByteDot : Levels<kCount> {
  template <int kRows>
  HWY_INLINE void apply(const QuantizedGroup* x, int first, Ints (&sums)[kRows]) const {
    static_assert(kBits < 8 || kCount == kQuads);
    const Words flip = hn::Set(kU32, kBits == 8 ? 0x80808080 : 0);
    LOCKSTEP_UNROLL
    for (int row = 0; row < kRows; ++row) {
      sums[row] = hn::Set(kI32, kBits == 8 ? std::bit_cast<int32_t>(kBias) : 0);
      LOCKSTEP_UNROLL
      for (int quad = 0; quad < kCount; quad += 4) {
        const auto level = [&](int i) { return hn::Xor(this->levels[quad + i], flip).raw; };
        asm(".arch armv8.2-a+dotprod\n"
            "sdot %0.4s, %2.16b, %1.4b[0]\n"
            "sdot %0.4s, %3.16b, %1.4b[1]\n"
            "sdot %0.4s, %4.16b, %1.4b[2]\n"
            "sdot %0.4s, %5.16b, %1.4b[3]"
            : "+&w"(sums[row].raw)
            : "w"(vld1q_s8(x[row].codes + 4 * (first + quad))), "w"(level(0)), "w"(level(1)),
              "w"(level(2)), "w"(level(3)));
      }
    }
  }
};

#endif

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
