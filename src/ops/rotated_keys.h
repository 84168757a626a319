// The keys of KvFormat::kK3V8, which hipfire calls fwht3.
//
// After their norm and their turn by position, queries and keys are multiplied by the R of
// formats/hadamard.h. That keeps their products, and makes a key's values nearly normal. Such a key
// k is stored as a code of three bits for each value, and an FP32 gamma:
//
//   code_i = how many of the seven thresholds lie below k_i / |k|      (below 0, if |k| <= 1e-10)
//   gamma  = |k| / |level(code)|, but at most kLargestGamma
//
// It is read as gamma x level(code_i), which has the key's length. A level may be rounded to FP16's
// precision. The order of the bits in a page is the back end's own.
#pragma once

#include "formats/hadamard.h"
#include "ops/attention.h"

namespace lockstep::rotated_keys {

inline constexpr int kSize = hadamard::kSize;
inline constexpr int kCodeBits = 3;
inline constexpr int kLevels = 1 << kCodeBits;
inline constexpr int kCodeBytes = kSize * kCodeBits / 8;
static_assert(kCodeBytes + sizeof(float) == kRotatedKeyBytes);

inline constexpr float kLeastLength = 1e-10F;
inline constexpr float kLargestGamma = 480000;  // keeps every value within FP16's range

// The Lloyd-Max quantiser for a normal variable of variance 1 / kSize. Both ascend.
constexpr float level(int code) {
  const int rank = code < kLevels / 2 ? kLevels / 2 - 1 - code : code - kLevels / 2;
  const float magnitude =
      rank < 2 ? (rank == 0 ? 0.015176F : 0.046469F) : (rank == 2 ? 0.083320F : 0.134860F);
  return code < kLevels / 2 ? -magnitude : magnitude;
}
constexpr float threshold(int index) {
  constexpr float kThresholds[kLevels - 1] = {-0.109068F, -0.064903F, -0.030827F, 0,
                                              0.030827F,  0.064903F,  0.109068F};
  return kThresholds[index];
}

// Of one value of a key whose length is `length`.
constexpr int code_of(float value, float length) {
  const float unit = value * (length > kLeastLength ? 1 / length : 0);
  int code = 0;
  for (int i = 0; i < kLevels - 1; ++i) code += unit > threshold(i) ? 1 : 0;
  return code;
}

constexpr float gamma_of(float length, float length_of_levels) {
  const float gamma = length / length_of_levels;
  return gamma > kLargestGamma ? kLargestGamma : gamma;
}

}  // namespace lockstep::rotated_keys
