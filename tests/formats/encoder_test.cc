#include "formats/encoder.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "base/error.h"
#include "base/numbers.h"
#include "formats/checkpoint.h"
#include "formats/codec.h"
#include "formats/contents.h"
#include "formats/tensor_encoder.h"
#include "support/data.h"

namespace lockstep {
namespace {

using ::testing::HasSubstr;
using testing::pocket;
using ::testing::ThrowsMessage;
using Values = std::vector<float>;

constexpr int kColumns = 768;  // an odd number of blocks, which leaves MQ4V2's lanes half empty

// Nearly Gaussian, and unlike std::normal_distribution the same in every standard library.
Values bell(int count, float deviation, int seed = 1) {
  std::mt19937 random(seed);
  Values values(count);
  for (float& value : values) {
    int sum = 0;
    for (int i = 0; i < 12; ++i) sum += static_cast<int>(random() >> 16);
    value = deviation * (sum / 65536.0F - 6);
  }
  return values;
}

// With the long tail of a trained model's.
Values uneven_mean_squares() {
  Values squares = bell(kColumns, 1, 2);
  for (float& value : squares) value = 0.1F + value * value * value * value;
  return squares;
}

Tensor matrix(const Values& values) {
  return make_tensor({DType::kF32, std::ssize(values) / kColumns, kColumns}, values);
}

Tensor encoded(const Tensor& from, DType type, const Values& mean_squares = {}, int threads = 1) {
  ThreadPool pool(threads);
  return encode_tensor("w", from, type, mean_squares, pool);
}

// With `mean_squares`, that of the product with uncorrelated inputs.
double relative_error(const Tensor& tensor, const Values& exact, const Values& mean_squares = {}) {
  const Values decoded = decode(tensor);
  double error = 0, total = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    const double weight = mean_squares.empty() ? 1 : mean_squares[i % tensor.columns];
    error += weight * std::pow(decoded[i] - exact[i], 2);
    total += weight * std::pow(exact[i], 2);
  }
  return std::sqrt(error / total);
}

struct Case {
  DType type;
  // The errors that llama.cpp's ggml_quantize_chunk() leaves on `values_`, without and with
  // uneven_mean_squares() as its importance. For MQ4V2, those of hipfire's rule in NumPy.
  double plain, weighted;
  float limit;  // of encode()
};

class Encoder : public ::testing::TestWithParam<Case> {
 protected:
  const DType type_ = GetParam().type;
  const Values values_ = bell(64 * kColumns, 0.02F);
};

INSTANTIATE_TEST_SUITE_P(Types, Encoder,
                         ::testing::Values(Case{DType::kQ8_0, 0.005218, 0.00516, 0x1p22F},
                                           Case{DType::kQ6_K, 0.017444, 0.013478, 0x1p22F},
                                           Case{DType::kQ5_K, 0.035558, 0.026834, 0x1p21F},
                                           Case{DType::kQ5_1, 0.037198, 0.024066, 0x1p15F},
                                           Case{DType::kQ4_K, 0.070341, 0.051378, 0x1p21F},
                                           Case{DType::kIQ4_NL, 0.075278, 0.059757, 0x1p22F},
                                           Case{DType::kIQ4_XS, 0.075853, 0.060782, 0x1p22F},
                                           Case{DType::kMQ4V2, 0.100097, 0.065098, 0x1p15F}),
                         [](const auto& info) {
                           return std::string(traits(info.param.type).name);
                         });

TEST_P(Encoder, IsAsAccurateAsTheFormatsOwnQuantiser) {
  const Values squares = uneven_mean_squares();
  EXPECT_LE(relative_error(encoded(matrix(values_), type_), values_), GetParam().plain);
  EXPECT_LE(relative_error(encoded(matrix(values_), type_, squares), values_, squares),
            GetParam().weighted);
}

TEST_P(Encoder, CalibrationLowersTheErrorOfTheProduct) {
  const Values squares = uneven_mean_squares();
  EXPECT_LT(relative_error(encoded(matrix(values_), type_, squares), values_, squares),
            0.85 * relative_error(encoded(matrix(values_), type_), values_, squares));
}

// Below 0.001 the FP16 scales are subnormal, and lose digits.
TEST_P(Encoder, IsAccurateAtEverySize) {
  for (const float deviation : {0.001F, 1.0F, GetParam().limit / 8}) {
    const Values values = bell(16 * kColumns, deviation);
    EXPECT_LT(relative_error(encoded(matrix(values), type_), values), 1.05 * GetParam().plain)
        << deviation;
  }
}

TEST_P(Encoder, KeepsConstantsOutliersAndOneSidedValues) {
  Values outlier = bell(kColumns, 0.02F), lone(kColumns), positive = outlier;
  // IQ4 has no level at zero, so an outlier of little importance would drown in its neighbours.
  const Values uneven = uneven_mean_squares();
  const auto important = std::ranges::max_element(uneven) - uneven.begin();
  outlier[important] = -500;
  lone[important] = 3;
  for (float& value : positive) value += 1;
  for (const Values& values :
       {Values(kColumns, 0.37F), Values(kColumns, -5.0F), outlier, lone, positive}) {
    for (const Values& squares : {Values(), uneven}) {
      EXPECT_LT(relative_error(encoded(matrix(values), type_, squares), values, squares),
                1.1 * GetParam().plain)
          << values[0];
    }
  }
}

TEST_P(Encoder, TinyValuesBecomeZero) {
  for (const float deviation : {0.0F, 1e-12F, 1e-30F, 1e-44F}) {
    for (const Values& squares : {Values(), uneven_mean_squares()}) {
      EXPECT_EQ(decode(encoded(matrix(bell(kColumns, deviation)), type_, squares)),
                Values(kColumns))
          << deviation;
    }
  }
}

TEST_P(Encoder, TakesValuesUpToItsLimitAndWritesNothingBeyond) {
  const float limit = GetParam().limit;
  Values values(kColumns, limit), decoded(kColumns);
  for (int i = 0; i < kColumns; i += 3) values[i] = -limit;
  std::vector<std::byte> blocks(TensorInfo{type_, 1, kColumns}.size_bytes());
  ASSERT_TRUE(encode(type_, values, blocks));
  decode(type_, blocks, decoded);
  EXPECT_THAT(decoded, ::testing::Pointwise(::testing::FloatNear(0.1F * limit), values));

  const std::vector<std::byte> before = blocks;
  for (const float bad : {NAN, INFINITY, -2 * limit}) {
    values.assign(kColumns, 1);
    values.back() = bad;
    EXPECT_FALSE(encode(type_, values, blocks));
    EXPECT_EQ(blocks, before);
  }
}

// Columns that the calibration text left silent, or that dwarf the others, must not ruin the matrix
// for another text.
TEST_P(Encoder, SurvivesDeadAndDominantColumns) {
  Values dead(kColumns, 1e-20F), dominant(kColumns, 1);
  for (int i = 0; i < kColumns; i += 50) dead[i] = 0;
  dominant[40] = 1e4F;
  for (const Values& squares : {Values(kColumns), dead, dominant}) {
    EXPECT_LT(relative_error(encoded(matrix(values_), type_, squares), values_),
              1.5 * GetParam().plain);
  }
}

TEST_P(Encoder, BytesDependOnNeitherThreadsNorNeighbours) {
  const Values squares = uneven_mean_squares();
  EXPECT_TRUE(std::ranges::equal(encoded(matrix(values_), type_, squares).bytes,
                                 encoded(matrix(values_), type_, squares, 3).bytes));

  const TypeTraits& block = traits(type_);
  std::vector<std::byte> all(3 * block.block_bytes), one(block.block_bytes);
  const std::span<const float> values(values_), importance(squares);
  const int size = block.block_values;
  ASSERT_TRUE(encode(type_, values.first(3 * size), all, importance.first(3 * size)));
  ASSERT_TRUE(encode(type_, values.subspan(size, size), one, importance.subspan(size, size)));
  EXPECT_TRUE(std::ranges::equal(one, std::span(all).subspan(one.size(), one.size())));
}

TEST(EncodeTensor, BeatsLlamaQuantizeOnEachTrainedMatrix) {
  const auto exact = Checkpoint::open(pocket() / "target");
  const auto theirs = Checkpoint::open(pocket() / "pocket-IQ4_XS.gguf");
  int compared = 0;
  for (const auto& [name, info] : theirs->tensors()) {
    if (traits(info.type).block_values == 1 || info.rows < 256) continue;
    const Tensor from = exact->read(name);
    const Values values = decode(from);
    EXPECT_LT(relative_error(encoded(from, info.type), values),
              relative_error(theirs->read(name), values))
        << name << " as " << traits(info.type).name;
    ++compared;
  }
  EXPECT_GT(compared, 25);
}

TEST(EncodeTensor, AwqScalesAreHalvesThatFollowTheRootOfTheInputsSize) {
  const Tensor from = matrix(bell(kColumns, 1));
  const Values squares = uneven_mean_squares();
  EXPECT_TRUE(encoded(from, DType::kMQ4V2).column_scales.empty());
  EXPECT_TRUE(encoded(from, DType::kQ4_K, squares).column_scales.empty());

  const Values scales = encoded(from, DType::kMQ4V2, squares).column_scales;
  ASSERT_EQ(scales.size(), kColumns);
  EXPECT_EQ(scales,
            encoded(matrix(bell(2 * kColumns, 3, 5)), DType::kMQ4V2, squares).column_scales);
  double mean_log = 0;
  for (int i = 0; i < kColumns; ++i) {
    EXPECT_EQ(scales[i], f16_to_float(float_to_f16(scales[i])));
    EXPECT_NEAR(scales[i] / scales[0] / std::pow(squares[i] / squares[0], 0.25), 1, 0.001);
    mean_log += std::log(scales[i]) / kColumns;
  }
  EXPECT_NEAR(mean_log, 0, 0.02);
}

TEST(EncodeTensor, NamesWhatItCannotEncode) {
  const auto expect_error = [](const Tensor& from, DType type, const Values& squares,
                               const char* cause) {
    EXPECT_THAT([&] { encoded(from, type, squares, 2); }, ThrowsMessage<Error>(HasSubstr(cause)));
  };
  const Tensor ones = matrix(Values(4 * kColumns, 1));
  expect_error(matrix(Values(kColumns, NAN)), DType::kMQ4V2, {}, "holds NaN or huge values");
  expect_error(encoded(ones, DType::kQ8_0), DType::kQ4_K, {}, "quantised already, as Q8_0");
  expect_error(ones, DType::kQ2_K, {}, "reads Q2_K but cannot write it");
  expect_error(make_tensor({DType::kF32, 1, 96}, Values(96)), DType::kQ6_K, {}, "multiple of 256");
  expect_error(ones, DType::kQ6_K, Values(5, 1), "the calibration measured 5");
  for (const float bad : {NAN, INFINITY, -1.0F}) {
    expect_error(ones, DType::kQ6_K, Values(kColumns, bad), "NaN, infinite or negative");
  }
}

}  // namespace
}  // namespace lockstep
