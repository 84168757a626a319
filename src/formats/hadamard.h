// The signed Hadamard transform of 256 values, which spreads an outlier over all of them:
//
//   R = diag(output signs) H diag(input signs) / 16        H[i][j] = (-1)^popcount(i & j)
//
// R is orthogonal. It is hipfire's, whose signs come from a generator and are stored in no file.
#pragma once

#include <concepts>
#include <cstdint>
#include <span>

namespace lockstep::hadamard {

inline constexpr int kSize = 256;
inline constexpr float kFactor = 1.0F / 16;

// A kernel reads these through a constexpr copy of its own.
struct Signs {
  uint32_t words[kSize / 32] = {};  // bit i % 32 of word i / 32 is set where sign i is positive

  constexpr explicit Signs(uint32_t state) {
    for (int i = 0; i < kSize; ++i) {
      state = state * 1103515245 + 12345;
      words[i / 32] |= (state >> 16 & 1) << i % 32;
    }
  }

  constexpr float operator[](int index) const {
    return (words[index / 32] >> index % 32 & 1) != 0 ? 1 : -1;
  }
};

inline constexpr Signs kInputSigns(42);
inline constexpr Signs kOutputSigns(1042);

// x = R x. The butterflies go from the nearest pairs to the farthest, here and in every kernel.
template <std::floating_point Real>
constexpr void rotate(std::span<Real, kSize> x) {
  for (int i = 0; i < kSize; ++i) x[i] *= kInputSigns[i];
  for (int distance = 1; distance < kSize; distance *= 2) {
    for (int first = 0; first < kSize; first += 2 * distance) {
      for (int i = first; i < first + distance; ++i) {
        const Real difference = x[i] - x[i + distance];
        x[i] += x[i + distance];
        x[i + distance] = difference;
      }
    }
  }
  for (int i = 0; i < kSize; ++i) x[i] *= kOutputSigns[i] * kFactor;
}

// x = R^-1 x, which is R with its two sets of signs exchanged.
template <std::floating_point Real>
constexpr void rotate_back(std::span<Real, kSize> x) {
  for (int i = 0; i < kSize; ++i) x[i] *= kInputSigns[i] * kOutputSigns[i];
  rotate(x);
  for (int i = 0; i < kSize; ++i) x[i] *= kInputSigns[i] * kOutputSigns[i];
}

}  // namespace lockstep::hadamard
