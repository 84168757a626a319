#include "formats/codec.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "formats/blocks.h"
#include "formats/encoder.h"

namespace lockstep {
namespace {

constexpr DType kEncoded[] = {DType::kQ8_0, DType::kIQ4_NL, DType::kIQ4_XS};

std::vector<float> round_trip(DType type, const std::vector<float>& values) {
  std::vector<std::byte> blocks(TensorInfo{type, 1, std::ssize(values)}.size_bytes());
  EXPECT_TRUE(encode(type, values, blocks));
  std::vector<float> decoded(values.size());
  decode(type, blocks, decoded);
  return decoded;
}

double relative_error(DType type, const std::vector<float>& values) {
  const std::vector<float> decoded = round_trip(type, values);
  double error = 0, total = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    error += std::pow(decoded[i] - values[i], 2);
    total += std::pow(values[i], 2);
  }
  return std::sqrt(error / total);
}

std::vector<float> gaussian(float deviation) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(1 << 16);
  for (float& value : values) value = normal(random);
  return values;
}

// The expected values are those of Python's gguf package.
TEST(Decode, GivesKnownValuesForAPatternedBlock) {
  struct Case {
    DType type;
    std::vector<int> scale_offsets;
    float first, eighteenth, last;
    double weighted_sum;
  };
  const Case cases[] = {
      {DType::kQ8_0, {0}, 85, -54, -48, -8080},
      {DType::kQ4_1, {0, 2}, 16, 13, 13, 4511},
      {DType::kQ5_1, {0, 2}, 20, 6, 6, 8429},
      {DType::kQ2_K, {80, 82}, 33, -3, 3, 127446},
      {DType::kIQ4_NL, {0}, -35, -10, 1, -6919},
      {DType::kQ4_K, {0, 2}, 290, -51, 31, 7097128},
      {DType::kQ5_K, {0, 2}, 786, -51, 91, 15551736},
      {DType::kQ6_K, {208}, -1431, 512, -60, 784420},
      {DType::kIQ4_XS, {0}, 65, 35, -16, -2091134},
  };
  for (const Case& expected : cases) {
    const TypeTraits& type = traits(expected.type);
    SCOPED_TRACE(type.name);
    std::vector<uint8_t> block(type.block_bytes);
    for (size_t k = 0; k < block.size(); ++k) block[k] = 37 * k + 11;
    for (const int offset : expected.scale_offsets) {
      block[offset] = 0x00;
      block[offset + 1] = 0x3C;
    }
    std::vector<float> values(type.block_values);
    decode(type.type, std::as_bytes(std::span(block)), values);
    double sum = 0;
    for (size_t i = 0; i < values.size(); ++i) sum += (i + 1.0) * values[i];
    EXPECT_EQ(values[0], expected.first);
    EXPECT_EQ(values[17], expected.eighteenth);
    EXPECT_EQ(values.back(), expected.last);
    EXPECT_EQ(sum, expected.weighted_sum);
  }
}

TEST(Encode, Q8IsWithinHalfAStep) {
  const std::vector<float> values = gaussian(0.02F);
  const std::vector<float> decoded = round_trip(DType::kQ8_0, values);
  for (size_t first = 0; first < values.size(); first += 32) {
    float largest = 0, worst = 0;
    for (size_t i = first; i < first + 32; ++i) {
      largest = std::max(largest, std::abs(values[i]));
      worst = std::max(worst, std::abs(values[i] - decoded[i]));
    }
    ASSERT_LE(worst, largest / 127 / 2 * (1 + 0x1p-10F));  // the step is rounded to FP16
  }
}

// On Gaussian values llama-quantize leaves 0.0761 with IQ4_NL and 0.0767 with IQ4_XS.
TEST(Encode, Iq4ErrorIsSmallAtEverySize) {
  for (const float deviation : {0.005F, 0.02F, 1.0F, 1000.0F}) {
    EXPECT_LT(relative_error(DType::kIQ4_NL, gaussian(deviation)), 0.0761) << deviation;
    EXPECT_LT(relative_error(DType::kIQ4_XS, gaussian(deviation)), 0.0767) << deviation;
  }
}

TEST(Encode, Iq4RecoversItsOwnLevelsOfEitherSign) {
  std::vector<float> values(256);
  for (int i = 0; i < 256; ++i) values[i] = iq4_level(i * 7 % 16) * (i / 32 % 2 ? 0.25F : -0.5F);
  EXPECT_EQ(round_trip(DType::kIQ4_NL, values), values);
  EXPECT_EQ(round_trip(DType::kIQ4_XS, values), values);
}

TEST(Encode, TinyValuesBecomeZero) {
  for (const DType type : kEncoded) {
    for (const float value : {0.0F, 1e-12F, -1e-30F, std::numeric_limits<float>::denorm_min()}) {
      EXPECT_EQ(round_trip(type, std::vector(256, value)), std::vector(256, 0.0F));
    }
  }
}

TEST(Encode, TakesValuesUpToItsLimitAndNoOthers) {
  for (const DType type : kEncoded) {
    std::vector<float> values = gaussian(1);
    values[5] = 0x1p22F;
    EXPECT_LT(relative_error(type, values), 0.1);
    std::vector<std::byte> blocks(values.size() * 2);
    for (const float bad : {NAN, INFINITY, -0x1p23F}) {
      values[5] = bad;
      EXPECT_FALSE(encode(type, values, blocks));
    }
  }
}

}  // namespace
}  // namespace lockstep
