#include "formats/hadamard.h"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <numeric>
#include <string>

namespace lockstep::hadamard {
namespace {

std::string bitmap_of(const Signs& signs) {
  std::string hex;
  for (int first = 0; first < kSize; first += 8) {
    int byte = 0;
    for (int i = 0; i < 8; ++i) byte |= (signs[first + i] > 0 ? 1 : 0) << i;
    hex += fmt::format("{:02x}", byte);
  }
  return hex;
}

TEST(Hadamard, HasHipfiresSigns) {
  EXPECT_EQ(bitmap_of(kInputSigns),
            "6f431f7edba4cc7df732616531ea6134acf88f3f38308757889d933fa3258e40");
  EXPECT_EQ(bitmap_of(kOutputSigns),
            "61b35e61a484ab8e3bc0812461c61c51b819d43a93ecf3be71423aeee9af0f39");
}

TEST(Hadamard, RotatesARampToItsCheckValues) {
  std::array<float, kSize> x{};
  std::iota(x.begin(), x.end(), 0.0F);
  rotate<float>(x);
  EXPECT_EQ((std::array{x[0], x[1], x[2], x[3], x[255]}),
            (std::array{-56.25F, 53.75F, -159.25F, -62.75F, 12.0F}));
}

TEST(Hadamard, IsTheMatrixOfItsDefinition) {
  for (int j = 0; j < kSize; ++j) {
    std::array<double, kSize> column{};
    column[j] = 1;
    rotate<double>(column);
    for (int i = 0; i < kSize; ++i) {
      const double entry = std::popcount(static_cast<unsigned>(i & j)) % 2 == 0 ? 1 : -1;
      ASSERT_EQ(column[i], kOutputSigns[i] * entry * kInputSigns[j] / 16) << i << ", " << j;
    }
  }
}

}  // namespace
}  // namespace lockstep::hadamard
