// GGUF's quantised blocks. The accessors are constexpr, so that kernels share them:
//
//   value(i) = d x scale(i / kGroup) x level(code(i)) - dmin x min(i / kGroup)
//
// `d` and `dmin` are FP16 bits. A type without a factor above lacks its member.
#pragma once

#include <cstdint>

#include "base/numbers.h"
#include "formats/tensor.h"

namespace lockstep {

// The 16 levels of IQ4_NL and IQ4_XS, as bytes of two words: a kernel cannot index a host array.
constexpr int iq4_level(int code) {
  constexpr uint64_t kNegative = 0xF6EADDCFBFAD9881;  // -127 -104 -83 -65 -49 -35 -22 -10
  constexpr uint64_t kPositive = 0x7159453526190D01;  // 1 13 25 38 53 69 89 113
  return static_cast<int8_t>((code < 8 ? kNegative : kPositive) >> 8 * (code % 8));
}

// Nibble `i` of `count` bytes, which hold all the low nibbles before the high ones.
constexpr int nibble(const uint8_t* bytes, int count, int i) {
  return bytes[i % count] >> 4 * (i / count) & 15;
}

// The 6-bit scales and minimums of Q4_K and Q5_K.
struct [[gnu::packed]] ScalesAndMins {
  uint8_t bytes[12];

  constexpr int scale(int j) const {
    return j < 4 ? bytes[j] & 63 : (bytes[j + 4] & 15) | (bytes[j - 4] >> 6) << 4;
  }
  constexpr int min(int j) const {
    return j < 4 ? bytes[j + 4] & 63 : bytes[j + 4] >> 4 | (bytes[j] >> 6) << 4;
  }
};

struct [[gnu::packed]] BlockQ8_0 {  // NOLINT(readability-identifier-naming)
  static constexpr int kValues = 32, kGroup = 32;
  uint16_t d;
  int8_t codes[32];

  constexpr int code(int i) const { return codes[i]; }
  constexpr float value(int i) const { return f16_to_float(d) * code(i); }
};

struct [[gnu::packed]] BlockQ2K {
  static constexpr int kValues = 256, kGroup = 16;
  uint8_t groups[16];
  uint8_t codes[64];
  uint16_t d, dmin;

  constexpr int scale(int j) const { return groups[j] & 15; }
  constexpr int min(int j) const { return groups[j] >> 4; }
  constexpr int code(int i) const { return codes[i / 128 * 32 + i % 32] >> 2 * (i / 32 % 4) & 3; }
  constexpr float value(int i) const {
    return f16_to_float(d) * (scale(i / 16) * code(i)) - f16_to_float(dmin) * min(i / 16);
  }
};

struct [[gnu::packed]] BlockQ4K {
  static constexpr int kValues = 256, kGroup = 32;
  uint16_t d, dmin;
  ScalesAndMins groups;
  uint8_t codes[128];

  constexpr int scale(int j) const { return groups.scale(j); }
  constexpr int min(int j) const { return groups.min(j); }
  constexpr int code(int i) const { return nibble(codes + i / 64 * 32, 32, i % 64); }
  constexpr float value(int i) const {
    return f16_to_float(d) * (scale(i / 32) * code(i)) - f16_to_float(dmin) * min(i / 32);
  }
};

struct [[gnu::packed]] BlockQ5K {
  static constexpr int kValues = 256, kGroup = 32;
  uint16_t d, dmin;
  ScalesAndMins groups;
  uint8_t high[32];
  uint8_t codes[128];

  constexpr int scale(int j) const { return groups.scale(j); }
  constexpr int min(int j) const { return groups.min(j); }
  constexpr int code(int i) const {
    return nibble(codes + i / 64 * 32, 32, i % 64) | (high[i % 32] >> i / 32 & 1) << 4;
  }
  constexpr float value(int i) const {
    return f16_to_float(d) * (scale(i / 32) * code(i)) - f16_to_float(dmin) * min(i / 32);
  }
};

struct [[gnu::packed]] BlockQ6K {
  static constexpr int kValues = 256, kGroup = 16;
  uint8_t codes[128];
  uint8_t high[64];
  int8_t scales[16];
  uint16_t d;

  constexpr int scale(int j) const { return scales[j]; }
  // The level is the code less 32.
  constexpr int code(int i) const {
    return nibble(codes + i / 128 * 64, 64, i % 128) |
           (high[i / 128 * 32 + i % 32] >> 2 * (i / 32 % 4) & 3) << 4;
  }
  constexpr float value(int i) const { return f16_to_float(d) * (scale(i / 16) * (code(i) - 32)); }
};

struct [[gnu::packed]] BlockIq4Nl {
  static constexpr int kValues = 32, kGroup = 32;
  uint16_t d;
  uint8_t codes[16];

  constexpr int code(int i) const { return nibble(codes, 16, i); }
  constexpr float value(int i) const { return f16_to_float(d) * iq4_level(code(i)); }
};

struct [[gnu::packed]] BlockIq4Xs {
  static constexpr int kValues = 256, kGroup = 32;
  uint16_t d;
  uint16_t scales_high;
  uint8_t scales_low[4];
  uint8_t codes[128];

  constexpr int scale(int j) const {
    return ((scales_low[j / 2] >> 4 * (j % 2) & 15) | (scales_high >> 2 * j & 3) << 4) - 32;
  }
  constexpr int code(int i) const { return nibble(codes + i / 32 * 16, 16, i % 32); }
  constexpr float value(int i) const {
    return f16_to_float(d) * (scale(i / 32) * iq4_level(code(i)));
  }
};

// In the types from here to MQ4V2 a value is  step x code + offset,  and the offset is added.
struct [[gnu::packed]] BlockQ4_1 {  // NOLINT(readability-identifier-naming)
  static constexpr int kValues = 32, kGroup = 32;
  uint16_t d, m;
  uint8_t codes[16];

  constexpr float step(int /*j*/) const { return f16_to_float(d); }
  constexpr float offset(int /*j*/) const { return f16_to_float(m); }
  constexpr int code(int i) const { return nibble(codes, 16, i); }
  constexpr float value(int i) const { return step(0) * code(i) + offset(0); }
};

struct [[gnu::packed]] BlockQ5_1 {  // NOLINT(readability-identifier-naming)
  static constexpr int kValues = 32, kGroup = 32;
  uint16_t d, m;
  uint8_t high[4];
  uint8_t codes[16];

  constexpr float step(int /*j*/) const { return f16_to_float(d); }
  constexpr float offset(int /*j*/) const { return f16_to_float(m); }
  constexpr int code(int i) const { return nibble(codes, 16, i) | (high[i / 8] >> i % 8 & 1) << 4; }
  constexpr float value(int i) const { return step(0) * code(i) + offset(0); }
};

struct [[gnu::packed]] BlockMq4 {
  static constexpr int kValues = 256, kGroup = 256;
  float a, z;
  uint8_t codes[128];

  constexpr float step(int /*j*/) const { return a; }
  constexpr float offset(int /*j*/) const { return z; }
  constexpr int code(int i) const { return codes[i / 2] >> 4 * (i % 2) & 15; }
  constexpr float value(int i) const { return a * code(i) + z; }
};

struct [[gnu::packed]] BlockMq4V2 {
  static constexpr int kValues = 256, kGroup = 128;
  struct [[gnu::packed]] {
    uint16_t a, z;
  } halves[2];
  uint8_t codes[128];

  constexpr float step(int j) const { return f16_to_float(halves[j].a); }
  constexpr float offset(int j) const { return f16_to_float(halves[j].z); }
  constexpr int code(int i) const { return codes[i / 2] >> 4 * (i % 2) & 15; }
  constexpr float value(int i) const { return step(i / 128) * code(i) + offset(i / 128); }
};

// The plain types, as blocks of one value.
struct [[gnu::packed]] BlockF32 {
  static constexpr int kValues = 1;
  float stored;
  constexpr float value(int /*i*/) const { return stored; }
};

struct [[gnu::packed]] BlockF16 {
  static constexpr int kValues = 1;
  uint16_t stored;
  constexpr float value(int /*i*/) const { return f16_to_float(stored); }
};

struct [[gnu::packed]] BlockBf16 {
  static constexpr int kValues = 1;
  uint16_t stored;
  constexpr float value(int /*i*/) const { return bf16_to_float(stored); }
};

// Calls `visitor` with a null pointer to the type's block, whose type is all that it carries.
template <class Visitor>
constexpr decltype(auto) visit_block(DType type, Visitor&& visitor) {
  switch (type) {
    case DType::kF16:
      return visitor(static_cast<const BlockF16*>(nullptr));
    case DType::kBF16:
      return visitor(static_cast<const BlockBf16*>(nullptr));
    case DType::kQ8_0:
      return visitor(static_cast<const BlockQ8_0*>(nullptr));
    case DType::kQ4_K:
      return visitor(static_cast<const BlockQ4K*>(nullptr));
    case DType::kQ5_K:
      return visitor(static_cast<const BlockQ5K*>(nullptr));
    case DType::kQ6_K:
      return visitor(static_cast<const BlockQ6K*>(nullptr));
    case DType::kIQ4_NL:
      return visitor(static_cast<const BlockIq4Nl*>(nullptr));
    case DType::kIQ4_XS:
      return visitor(static_cast<const BlockIq4Xs*>(nullptr));
    case DType::kQ4_1:
      return visitor(static_cast<const BlockQ4_1*>(nullptr));
    case DType::kQ5_1:
      return visitor(static_cast<const BlockQ5_1*>(nullptr));
    case DType::kQ2_K:
      return visitor(static_cast<const BlockQ2K*>(nullptr));
    case DType::kMQ4:
      return visitor(static_cast<const BlockMq4*>(nullptr));
    case DType::kMQ4V2:
      return visitor(static_cast<const BlockMq4V2*>(nullptr));
    case DType::kF32:
      break;
  }
  return visitor(static_cast<const BlockF32*>(nullptr));
}

}  // namespace lockstep
