#include "ops/projection.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <optional>

#include "base/error.h"
#include "base/numbers.h"
#include "ops/projection_cases.h"
#include "support/targets.h"
#include "support/values.h"

namespace lockstep::testing::projections {
namespace {

Matrices last_rows(Matrices matrices, int count) {
  for (Matrix& each : matrices) each = each.last(count);
  return matrices;
}

::testing::AssertionResult same(const Matrices& got, const Matrices& expected) {
  for (size_t result = 0; result < got.size(); ++result) {
    for (int row = 0; row < got[result].rows(); ++row) {
      if (same_bits(got[result].row(row), expected[result].row(row))) continue;
      return ::testing::AssertionFailure()
             << "result " << result << " differs in row " << row << " of " << got[result].rows();
    }
  }
  return ::testing::AssertionSuccess();
}

struct Size {
  int rows;
  int columns;
};

// Awkward sizes that a type allows.
std::vector<Size> sizes_for(const TypeTraits& type) {
  if (type.block_values == 256) return {{137, 768}, {203, 256}};
  if (type.block_values == 32) return {{203, 32}, {75, 576}, {21, 960}};
  return {{203, 33}, {75, 576}, {137, 131}, {5, 7}};
}

class ProjectionTest : public DeviceTest {
 protected:
  Tensor weights(DType type, int rows, int columns) {
    return with_usual_scales(random_tensor(random_, type, rows, columns));
  }
  // With column scales that no other tensor has, or with none.
  Tensor own_scales(Tensor rotated) {
    rotated.column_scales = random_column_scales(random_, columns_of(rotated));
    return rotated;
  }
  static Tensor no_scales(Tensor rotated) {
    rotated.column_scales.clear();
    return rotated;
  }
  Matrix values(int width, int rows = kRows) {
    return {width, normal_values(random_, static_cast<size_t>(rows) * width)};
  }
  // With an epsilon large enough to matter.
  Norm norm(int width) { return {normal_values(random_, width, 0.3F, 1), 1e-2F}; }

  Matrix tokens(int vocabulary, int rows = kRows) {
    Matrix ids{1, {0, static_cast<float>(vocabulary - 1)}};
    while (ids.rows() < rows) ids.values.push_back(static_cast<float>(random_() % vocabulary));
    return ids;
  }

  // Every other row has one, and every seventh is all zero.
  Matrix with_outliers(Matrix matrix, float size) {
    for (int row = 0; row < matrix.rows(); ++row) {
      if (row % 2 == 0) matrix.row(row)[random_() % matrix.width] = row % 4 == 0 ? size : -size;
      if (row % 7 == 0) std::ranges::fill(matrix.row(row), 0);
    }
    return matrix;
  }

  // Its rows are random windows on a few rows' blocks, which is much quicker to make.
  Tensor large_weights(DType type, int rows, int columns) {
    const Tensor pool = weights(type, 4, columns);
    const TensorInfo info{type, rows, columns};
    const size_t block = traits(type).block_bytes;
    auto bytes = std::make_shared<std::vector<std::byte>>(info.size_bytes());
    for (int row = 0; row < rows; ++row) {
      const size_t start = random_() % (3 * info.row_bytes() / block) * block;
      std::memcpy(bytes->data() + row * info.row_bytes(), &pool.bytes[start], info.row_bytes());
    }
    return {info, *bytes, bytes, pool.column_scales};
  }

  // The shapes of the 27B, with fewer weight rows where all of them would take too long.
  std::vector<std::pair<Case, Matrices>> large_cases(DType type) {
    const bool cuda = GetParam().cuda;
    const int divisor = !cuda ? 64 : type == DType::kIQ4_XS ? 1 : 4;
    const int rows = cuda ? 130 : 9;
    const auto large = [&](int out, int in) { return large_weights(type, out / divisor, in); };
    const int width = 5120 / divisor;
    return {
        {projection({large(10240, 5120), large(6144, 5120), weights(DType::kQ8_0, 48, 5120),
                     weights(DType::kF32, 48, 5120)}),
         {values(5120, rows)}},
        {gated(large(17408, 5120), large(17408, 5120)), {values(5120, rows)}},
        {residual(large(5120, 6144), norm(width)), {values(6144, rows), values(width, rows)}},
        {residual(large(5120, 17408), norm(width)), {values(17408, rows), values(width, rows)}},
    };
  }

  // Against FP64, and then to the bit in smaller steps, where the rows lie elsewhere.
  void check(const Case& op, const Matrices& in, int stride = 1) {
    SCOPED_TRACE(op.name);
    const auto backend = device().open(kCapacity);
    const Runner run = op.load(*backend, kCapacity.rows);
    const Matrices out = run(in);
    const auto expected = op.expected(Reference(device(), GetParam().cuda, stride), in, out);
    for (size_t i = 0; i < out.size(); ++i) {
      ASSERT_TRUE(matches(out[i], expected[i])) << "result " << i;
    }
    for (const int rows : kFewerRows) {
      if (rows >= in[0].rows()) break;
      ASSERT_TRUE(same(run(last_rows(in, rows)), last_rows(out, rows)));
    }
  }

  // Each count has a kernel of its own. Its last eight rows are partly padding in the second step.
  void check_every_count(const Case& op, const Matrices& in) {
    SCOPED_TRACE(op.name);
    const auto backend = device().open(kCapacity);
    const Runner run = op.load(*backend, kCapacity.rows);
    Matrices alone;
    for (int left = 128; left > 0; --left) {
      Matrices row = last_rows(in, left);
      for (Matrix& each : row) each.values.resize(each.width);
      const Matrices out = run(row);
      alone.resize(out.size());
      for (size_t i = 0; i < out.size(); ++i) {
        alone[i].width = out[i].width;
        alone[i].values.insert(alone[i].values.end(), out[i].values.begin(), out[i].values.end());
      }
    }
    for (int count = 8; count <= 128; count += 8) {
      for (const int rows : {count, count - 3}) {
        ASSERT_TRUE(same(run(last_rows(in, rows)), last_rows(alone, rows)));
      }
    }
  }

  // The first step is of another capacity, and the later ones repeat a size, to replay a graph.
  static void check_same_on(std::span<const DeviceOptions> devices, const Case& op,
                            const Matrices& in) {
    SCOPED_TRACE(op.name);
    const auto usual = open_device({.threads = 1});
    const auto roomier = usual->open({512, 512, 3, 1024, 48});
    const Matrices expected = op.load(*roomier, kCapacity.rows)(in);
    for (const DeviceOptions& options : devices) {
      const auto other = open_device(options);
      const auto backend = other->open(kCapacity);
      const Runner run = op.load(*backend, kCapacity.rows);
      for (const int rows : {in[0].rows(), 1, 8, 1, 7, 1}) {
        ASSERT_TRUE(same(run(last_rows(in, rows)), last_rows(expected, rows)))
            << options.threads << " threads, off: " << ::testing::PrintToString(options.routes_off);
      }
    }
  }

  bool has_prefill_gemm() {
    return std::ranges::any_of(device().routes(), [](const RouteInfo& route) {
      return route.name == "prefill-gemm" && route.usable;
    });
  }

  // Against launches of 128 rows, and a row alone. With 41 tiles of weights, the first count takes
  // waves of wide tiles of tokens, and the second of narrow ones. With a `stride`, FP64 too.
  void check_many_rows(const Case& op, const Matrices& in, int stride = 0) {
    SCOPED_TRACE(op.name);
    const auto streaming = open_device({.routes_off = {"prefill-gemm"}});
    const auto other = streaming->open(kPromptCapacity), backend = device().open(kPromptCapacity);
    const Matrices out = op.load(*other, kManyRows)(in);
    const Runner run = op.load(*backend, kManyRows);
    for (const int rows : {kManyRows, 509, 1}) {
      ASSERT_TRUE(same(run(last_rows(in, rows)), last_rows(out, rows)));
    }
    if (stride == 0) return;
    const auto expected = op.expected(Reference(device(), true, stride), in, out);
    for (size_t i = 0; i < out.size(); ++i) {
      ASSERT_TRUE(matches(out[i], expected[i])) << "result " << i;
    }
  }

  static std::vector<DeviceOptions> equivalent_devices() {
    if (!GetParam().cuda) return {{.threads = 2}, {.threads = 3}};
    return {{.routes_off = {"fixed-k-gemm", "prefill-gemm"}},
            {.routes_off = {"tensor-gemm"}},
            {.routes_off = {"overlap"}},
            {.routes_off = {"graphs"}}};
  }

  Chain chain_weights(DType type, int width, int hidden, int vocabulary) {
    const bool rotated = traits(type).rotated;  // which an embedding cannot be
    return {weights(rotated ? DType::kQ8_0 : type, vocabulary, width),
            weights(type, 19, width),
            weights(type, hidden, width),
            weights(type, hidden, width),
            weights(type, width, hidden),
            norm(width),
            norm(width),
            rotated ? std::optional(weights(type, vocabulary, width)) : std::nullopt};
  }

 private:
  Random random_{7};
};

TEST_P(ProjectionTest, ProjectsEveryType) {
  for (const TypeTraits& type : kTypes) {
    for (const auto [rows, columns] : sizes_for(type)) {
      check(projection({weights(type.type, rows, columns)}), {values(columns)});
    }
  }
}

TEST_P(ProjectionTest, JoinsPartsOfMixedTypesAndAddsABias) {
  const std::vector mixed{weights(DType::kQ5_K, 130, 256), weights(DType::kIQ4_XS, 64, 256),
                          weights(DType::kF32, 6, 256),    weights(DType::kQ8_0, 48, 256),
                          weights(DType::kQ6_K, 1, 256),   weights(DType::kBF16, 6, 256)};
  check(projection(mixed), {values(256)});
  check(projection(mixed, values(255, 1).values), {values(256)});
  const std::vector alike{weights(DType::kIQ4_NL, 70, 576), weights(DType::kIQ4_NL, 6, 576),
                          weights(DType::kIQ4_NL, 6, 576)};
  check(projection(alike, values(82, 1).values), {values(576)});
}

TEST_P(ProjectionTest, JoinsRotatedPartsWithAnyScalesAndPlainOnes) {
  const auto part = [&](DType type, int rows) { return weights(type, rows, 512); };
  const std::vector mixed{part(DType::kMQ4V2, 130),
                          part(DType::kQ8_0, 48),
                          own_scales(part(DType::kMQ4V2, 70)),
                          part(DType::kMQ4, 33),
                          part(DType::kMQ4V2, 6),
                          part(DType::kF16, 6),
                          own_scales(part(DType::kMQ4, 1)),
                          no_scales(part(DType::kMQ4V2, 6))};
  check(projection(mixed, values(300, 1).values), {values(512)}, 3);
}

TEST_P(ProjectionTest, GatesRotatedPartsWithAnyScalesAndPlainOnes) {
  const auto part = [&](DType type) { return weights(type, 70, 512); };
  const Matrices in{values(512, 130)};
  check(gated(part(DType::kMQ4V2), own_scales(part(DType::kMQ4V2))), in);
  check(gated(no_scales(part(DType::kMQ4V2)), part(DType::kMQ4V2)), in);
  check(gated(own_scales(part(DType::kMQ4)), no_scales(part(DType::kMQ4V2))), in);
  check(gated(part(DType::kIQ4_XS), part(DType::kMQ4V2)), in);
}

// Ops that read one operand, or operands of one width, must not take one another's rotation.
TEST_P(ProjectionTest, ChainsOpsWhoseScalesDiffer) {
  Chain layers = chain_weights(DType::kMQ4V2, 512, 512, 77);
  layers.side = own_scales(layers.side);
  layers.down = no_scales(layers.down);
  layers.untied = own_scales(layers.head());
  check(chain(layers), {tokens(77, 130)}, 3);
}

TEST_P(ProjectionTest, RefusesARotatedEmbedding) {
  const auto backend = device().open(kCapacity);
  const Tensor table = weights(DType::kMQ4V2, 9, 256);
  EXPECT_THROW(backend->make_embedding(backend->make_token_table(table), norm(256)), Error);
}

TEST_P(ProjectionTest, JoinsManyPartsOfOneTypeOnTheRouteOfOne) {
  std::vector<Tensor> parts(10);
  for (Tensor& part : parts) part = weights(DType::kQ8_0, 24, 256);
  check(projection(parts), {values(256, 9)});
  const auto backend = device().open(kCapacity);
  EXPECT_EQ(backend->make_projection(parts, {})->route(),
            backend->make_projection({parts.data(), 1}, {})->route());
}

TEST_P(ProjectionTest, EveryRowCountGivesTheBitsOfARowAlone) {
  constexpr std::array kOfEachKind{DType::kBF16, DType::kIQ4_XS, DType::kMQ4V2};
  for (const TypeTraits& type : kTypes) {
    if (!GetParam().cuda && std::ranges::count(kOfEachKind, type.type) == 0) continue;
    check_every_count(chain(chain_weights(type.type, 256, 1280, 78)), {tokens(78)});
  }
}

// Blocks take several tiles each, or share one with many others; their stages differ in size.
TEST_P(ProjectionTest, LargeShapesGiveTheBitsOfARowAloneAtEveryRowCount) {
  if (!GetParam().cuda) GTEST_SKIP() << "the shapes are those of the GPU's division of work";
  check_every_count(residual(large_weights(DType::kIQ4_XS, 20000, 512), norm(20000)),
                    {values(512, 128), values(20000, 128)});
  check_every_count(projection({large_weights(DType::kQ8_0, 256, 12800)}), {values(12800, 128)});
  check_every_count(
      projection({large_weights(DType::kIQ4_XS, 6144, 5120), weights(DType::kQ8_0, 96, 5120)}),
      {values(5120, 128)});
}

TEST_P(ProjectionTest, LargePromptsGiveTheBitsOfARowAloneInEveryType) {
  if (!has_prefill_gemm()) GTEST_SKIP() << "this target takes all row counts alike";
  const Matrices in{values(1280, kManyRows), values(5202, kManyRows)};
  const Norm gain = norm(5202);
  for (const TypeTraits& type : kTypes) {
    check_many_rows(residual(large_weights(type.type, 5202, 1280), gain), in);
  }
}

// A block goes from type to type, and the blocks of a cluster differ in theirs.
TEST_P(ProjectionTest, LargePromptsJoinPartsOfMixedTypes) {
  if (!has_prefill_gemm()) GTEST_SKIP() << "this target takes all row counts alike";
  const std::vector mixed{
      large_weights(DType::kIQ4_XS, 1601, 1280), large_weights(DType::kF32, 700, 1280),
      large_weights(DType::kQ8_0, 48, 1280),     large_weights(DType::kQ5_K, 1100, 1280),
      large_weights(DType::kIQ4_XS, 1000, 1280), large_weights(DType::kQ6_K, 500, 1280)};
  check_many_rows(projection(mixed, values(4949, 1).values), {values(1280, kManyRows)}, 61);
}

TEST_P(ProjectionTest, LargePromptsJoinRotatedAndPlainParts) {
  if (!has_prefill_gemm()) GTEST_SKIP() << "this target takes all row counts alike";
  const std::vector mixed{
      large_weights(DType::kMQ4V2, 1601, 1280), large_weights(DType::kQ8_0, 48, 1280),
      own_scales(large_weights(DType::kMQ4V2, 700, 1280)), large_weights(DType::kQ2_K, 500, 1280)};
  check_many_rows(projection(mixed, values(2849, 1).values), {values(1280, kManyRows)}, 61);
}

TEST_P(ProjectionTest, LargePromptsChainNormedOperands) {
  if (!has_prefill_gemm()) GTEST_SKIP() << "this target takes all row counts alike";
  const auto matrix = [&](int rows, int columns) {
    return large_weights(DType::kIQ4_NL, rows, columns);
  };
  const Chain layers{matrix(301, 2080),  matrix(19, 2080), matrix(2592, 2080), matrix(2592, 2080),
                     matrix(2080, 2592), norm(2080),       norm(2080)};
  check_many_rows(chain(layers), {tokens(301, kManyRows)}, 61);
}

TEST_P(ProjectionTest, GatesEveryType) {
  for (const TypeTraits& type : kTypes) {
    const auto [rows, columns] = sizes_for(type)[1];
    check(gated(weights(type.type, rows, columns), weights(type.type, rows, columns)),
          {values(columns)});
  }
  check(gated(weights(DType::kF16, 5, 7), weights(DType::kF16, 5, 7)), {values(7)});
}

TEST_P(ProjectionTest, GatesWithTwoTypes) {
  for (size_t i = 0; i < std::size(kTypes); ++i) {
    const DType up = kTypes[(i + 4) % std::size(kTypes)].type;
    check(gated(weights(kTypes[i].type, 70, 256), weights(up, 70, 256)), {values(256)});
  }
}

TEST_P(ProjectionTest, AddsToTheResidualAndNormsItInEveryType) {
  for (const TypeTraits& type : kTypes) {
    for (const auto [rows, columns] : sizes_for(type)) {
      check(residual(weights(type.type, rows, columns), norm(rows)),
            {values(columns), values(rows)});
    }
  }
}

TEST_P(ProjectionTest, ChainsNormedOperandsFromATiedTableToItsHead) {
  for (const TypeTraits& type : kTypes) {
    const int width = type.block_values == 256 ? 256 : type.block_values == 32 ? 160 : 131;
    const int hidden = type.block_values == 256 ? 256 : type.block_values == 32 ? 96 : 45;
    check(chain(chain_weights(type.type, width, hidden, 77)), {tokens(77)});
  }
}

TEST_P(ProjectionTest, HeadPicksScatteredRows) {
  const Matrix x = values(256);
  for (const DType type : {DType::kQ6_K, DType::kBF16, DType::kMQ4V2}) {
    const Tensor table = weights(type, 203, 256);
    const auto backend = device().open(kCapacity);
    const auto head = backend->make_head(backend->make_token_table(table));
    const auto operand = backend->make_operand(256);
    const auto logits = backend->make_rows(kCapacity.outputs, 203);
    const auto program =
        backend->make_program([&](const Step& step) { head->run(step, *operand, *logits); });
    operand->write(x.values);
    program->run(step_of(kRows));  // a step may want no logits
    for (const int count : kFewerRows) {
      Step step = step_of(kRows);
      Matrix picked{256};
      for (int i = 0; i < count; ++i) {
        const int row = (kRows - 1 + i * 77 + count - 1) % kRows;
        step.outputs.push_back({.row = row, .position = row + 1, .token = 0});
        picked.values.insert(picked.values.end(), x.row(row).begin(), x.row(row).end());
      }
      program->run(step);
      ASSERT_TRUE(matches(read(*logits, count, 203),
                          Reference(device(), GetParam().cuda, 1).project({&table, 1}, picked)));
    }
  }
}

TEST_P(ProjectionTest, TakesOutliersAndZeroRows) {
  constexpr int kFew = 34;
  for (const TypeTraits& type : kTypes) {
    const Tensor first = weights(type.type, 70, 768);
    const Matrix x = with_outliers(values(768, kFew), 1e5F);
    check(projection({first}), {x});
    check(residual(first, norm(70)), {x, with_outliers(values(70, kFew), 0)});
    check(residual(first, norm(70)), {values(768, kFew), with_outliers(values(70, kFew), 1e5F)});
    // The products reach 10^5. A column scale may make a weight four times as large.
    const float size = first.column_scales.empty() ? 3e3F : 3e3F / 4;
    check(gated(first, weights(type.type, 70, 768)), {with_outliers(values(768, kFew), size)});
  }
}

TEST_P(ProjectionTest, KeepsThePrecisionOfSmallAndLargeWeightRows) {
  // The small factors make block scales subnormal, and FP16 weights too.
  constexpr std::array kFactors{0x1p-10F, 0x1p12F, 0.0F, 0x1p-5F, 1.0F, 0x1p6F, -0x1p-7F};
  for (const TypeTraits& type : kTypes) {
    Tensor uneven = weights(type.type, 70, 768);
    std::vector<std::byte> bytes(uneven.bytes.begin(), uneven.bytes.end());
    for (int row = 0; row < 70; ++row) {
      change_numbers(type.type,
                     std::span(bytes).subspan(row * uneven.row_bytes(), uneven.row_bytes()),
                     [&](float number) { return number * kFactors[row % 7]; });
    }
    uneven.bytes = bytes;
    check(projection({uneven}), {values(768, 9)});
  }
}

TEST_P(ProjectionTest, ANanWeightReachesTheLogitsOfItsRowsAlone) {
  Chain with_nan = chain_weights(DType::kF32, 256, 256, 77);
  std::vector<std::byte> bytes(with_nan.table.bytes.begin(), with_nan.table.bytes.end());
  std::fill_n(bytes.begin(), with_nan.table.row_bytes(), std::byte{0xFF});  // token 0
  with_nan.table.bytes = bytes;
  const auto backend = device().open(kCapacity);
  const Matrices out = load_chain(*backend, kCapacity.rows, with_nan)({{1, {5, 0, 7}}});
  for (size_t result = 0; result < out.size(); ++result) {
    for (int row = 0; row < 3; ++row) {
      EXPECT_EQ(std::isnan(out[result].row(row).back()), row == 1) << result << ", row " << row;
    }
  }
}

TEST_P(ProjectionTest, ReadsWeightsAtAnyAlignment) {
  for (const TypeTraits& type : kTypes) {
    Tensor shifted = weights(type.type, 9, 256);
    std::vector<std::byte> bytes(1);
    bytes.insert(bytes.end(), shifted.bytes.begin(), shifted.bytes.end());
    shifted.bytes = std::span(bytes).subspan(1);
    check(projection({shifted}), {values(256, 2)});
  }
}

TEST_P(ProjectionTest, ThreadsCapacityAndLaunchRoutesChangeNoBit) {
  for (const DType type : {DType::kBF16, DType::kQ4_K, DType::kIQ4_XS, DType::kMQ4V2}) {
    check_same_on(equivalent_devices(), chain(chain_weights(type, 256, 512, 203)),
                  {tokens(203).last(33)});
  }
}

TEST_P(ProjectionTest, LargeWidthsOfEveryType) {
  for (const TypeTraits& type : kTypes) {
    for (const auto& [op, in] : large_cases(type.type)) {
      check(op, in, !GetParam().cuda ? 3 : type.type == DType::kIQ4_XS ? 61 : 127);
    }
  }
}

TEST_P(ProjectionTest, LargeWidthsGiveTheSameBitsOnEquivalentDevices) {
  for (const DType type : {DType::kIQ4_XS, DType::kQ4_K, DType::kMQ4V2}) {
    for (const auto& [op, in] : large_cases(type)) check_same_on(equivalent_devices(), op, in);
  }
}

LOCKSTEP_ON_EVERY_TARGET(ProjectionTest);

}  // namespace
}  // namespace lockstep::testing::projections
