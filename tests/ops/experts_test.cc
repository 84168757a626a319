#include "ops/experts.h"

#include <gmock/gmock.h>

#include <cmath>

#include "base/error.h"
#include "ops/experts_reference.h"
#include "ops/projection_cases.h"
#include "support/targets.h"

namespace lockstep::testing {
namespace {

using enum DType;
using projections::step_of;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr Capacity kCapacity{
    .rows = 130, .outputs = 16, .slots = 1, .context = 192, .pages = 3, .drafts = kMaxDrafts};

struct MatrixTypes {
  DType gate, up, down;
};

constexpr MatrixTypes all(DType type) { return {type, type, type}; }

ExpertsSpec random_spec(Random& random, int width, const ExpertsShape& shape, MatrixTypes routed,
                        MatrixTypes shared) {
  const auto weights = [&](MatrixTypes types, int experts, int hidden) {
    return ExpertWeights{random_tensor(random, types.gate, experts * hidden, width),
                         random_tensor(random, types.up, experts * hidden, width),
                         random_tensor(random, types.down, experts * width, hidden)};
  };
  const float deviation = 1 / std::sqrt(static_cast<float>(width));
  return {shape,
          normal_values(random, size_t(shape.count) * width, deviation),
          normal_values(random, width, deviation),
          weights(routed, shape.count, shape.hidden),
          weights(shared, 1, shape.shared_hidden),
          {normal_values(random, width, 0.2F, 1), 1e-6F}};
}

Matrix random_rows(Random& random, int rows, int width) {
  return {width, normal_values(random, size_t(rows) * width)};
}

bool all_nan(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return std::isnan(value); });
}

// An op in programs that are replayed. Rows past a step's own hold NaN.
class LoadedExperts {
 public:
  LoadedExperts(Backend& backend, const ExpertsSpec& spec)
      : width_(spec.width()),
        op_(backend.make_experts(spec)),
        x_(backend.make_operand(width_)),
        out_(backend.make_rows(kCapacity.rows, width_)),
        run_(backend.make_program([this](const Step& step) { op_->run(step, *x_, *out_); })),
        run_normed_(backend.make_program([this](const Step& step) { op_->run(step, *x_, *out_); })),
        add_(backend.make_program([this](const Step& step) { op_->add(step, *x_, *out_, *x_); })) {}

  std::string_view route() const { return op_->route(); }
  Matrix operand(int rows) const { return {width_, x_->read(rows)}; }

  Matrix run(const Matrix& x) {
    fill(*x_, x);
    return through(*run_, x.rows(), {width_});
  }
  // The operand becomes the norm of the result.
  Matrix add(const Matrix& residual) { return through(*add_, residual.rows(), residual); }
  // On what add() left. A recording holds whether its operand was normed, so this has its own.
  Matrix run_normed(int rows) { return through(*run_normed_, rows, {width_}); }

 private:
  void fill(Activations& to, Matrix leading) const {
    leading.values.resize(size_t(kCapacity.rows) * width_, NAN);
    to.write(leading.values);
  }

  Matrix through(Program& program, int rows, const Matrix& out) {
    fill(*out_, out);
    Step step = step_of(rows);
    step.lanes[0].replying = rows <= kMaxTreeRows;  // only replies are recorded
    program.run(step);
    return {width_, out_->read(rows)};
  }

  int width_;
  std::unique_ptr<Experts> op_;
  std::unique_ptr<Operand> x_;
  std::unique_ptr<Rows> out_;
  std::unique_ptr<Program> run_, run_normed_, add_;
};

class ExpertsTest : public DeviceTest {
 protected:
  LoadedExperts load(const ExpertsSpec& spec) {
    if (!backend_) backend_ = device().open(kCapacity);
    return {*backend_, spec};
  }

  // The operand and the hidden values are rounded, and SwiGLU about doubles the first error. A
  // value in 8 bits is typically off by 5e-3 of its group, or 1e-2 if the group has long tails, as
  // hidden values do; in FP16 it is 2e-4, and so is each weight.
  double tolerance(const ExpertsSpec& spec) const {
    if (GetParam().cuda) return 2e-3;
    const auto plain = [](const ExpertWeights& each) {
      return std::ranges::all_of(std::array{each.gate.type, each.up.type, each.down.type},
                                 [](DType type) { return traits(type).block_values == 1; });
    };
    return plain(spec.routed) && plain(spec.shared) ? 1e-5 : 3e-2;
  }

  // Checks every `stride`-th row, from the operand as the op was given it.
  void expect_definition(const ExpertsSpec& spec, const Matrix& x, const Matrix& y,
                         int stride = 1) const {
    for (int row = x.rows() - 1; row >= 0; row -= stride) {
      EXPECT_LT(relative_error(y.row(row), NaiveExperts(spec)(x.row(row))), tolerance(spec))
          << "row " << row << " of " << x.rows();
    }
  }

  // Then the last rows alone must give the same bits, for each count in `fewer`.
  void check(const ExpertsSpec& spec, int rows, int stride = 1,
             std::initializer_list<int> fewer = {}) {
    LoadedExperts op = load(spec);
    const Matrix x = random_rows(random_, rows, spec.width());
    const Matrix y = op.run(x);
    expect_definition(spec, op.operand(rows), y, stride);
    for (const int count : fewer) {
      EXPECT_TRUE(same_bits(op.run(x.last(count)).values, y.last(count).values))
          << count << " of " << rows << " rows";
    }
  }

  Random random_{12};

 private:
  std::unique_ptr<Backend> backend_;
};

TEST_P(ExpertsTest, WholeGroupsOfColumnsTakeTheTunedRoute) {
  if (!GetParam().cuda || GetParam().portable) GTEST_SKIP() << "it has no route to choose";
  const auto route = [&](int hidden) {
    return load(random_spec(random_, 128, {1, 1, 128, hidden}, all(kQ8_0), all(kQ8_0))).route();
  };
  EXPECT_EQ(route(96), "portable");
  const std::vector<RouteInfo> routes = device().routes();
  const bool usable = std::ranges::find(routes, "grouped-gemm", &RouteInfo::name)->usable;
  EXPECT_EQ(route(128), usable ? "grouped-gemm" : "portable");
}

TEST_P(ExpertsTest, EveryTypeMatchesTheDefinition) {
  for (const TypeTraits& each : kTypes) {
    if (each.rotated) continue;
    SCOPED_TRACE(each.name);
    const DType type = each.type;
    check(random_spec(random_, 256, {2, 2, 256, 128}, all(type), {type, type, kF16}), 9, 8, {2});
  }
}

TEST_P(ExpertsTest, EachMatrixMayHaveItsOwnType) {
  check(random_spec(random_, 512, {3, 2, 128, 256}, {kQ4_K, kIQ4_XS, kQ5_1}, {kQ8_0, kBF16, kQ6_K}),
        20, 6, {3});
}

// Flash-Next's, whose 640 columns end in the middle of a block of 256.
TEST_P(ExpertsTest, LargeExpertsMatchTheDefinition) {
  check(random_spec(random_, 2560, {2, 2, 640, 128}, {kQ4_K, kQ4_K, kIQ4_NL}, all(kQ8_0)), 9, 8,
        {2});
}

TEST_P(ExpertsTest, ShapesNeedNotFillTiles) {
  check(random_spec(random_, 75, {5, 5, 21, 9}, all(kF32), all(kBF16)), 70, 1, {2});
}

TEST_P(ExpertsTest, ChoosesAmongTheMostExperts) {
  const ExpertsSpec spec = random_spec(
      random_, 32, {ExpertsShape::kMaxCount, ExpertsShape::kMaxUsed, 8, 8}, all(kF16), all(kF16));
  check(spec, 20, 1, {2});
}

TEST_P(ExpertsTest, TiesGoToTheLowerIndex) {
  ExpertsSpec spec = random_spec(random_, 64, {70, 3, 32, 32}, all(kF32), all(kF32));
  for (size_t i = 2 * 64; i < spec.router.size(); ++i) spec.router[i] = spec.router[i % (2 * 64)];
  check(spec, 6);
}

TEST_P(ExpertsTest, TheRouterKeepsMoreBitsThanFp16) {
  ExpertsSpec spec = random_spec(random_, 64, {4, 1, 32, 32}, all(kF32), all(kF32));
  for (int expert = 0; expert < 4; ++expert) {
    std::fill_n(&spec.router[expert * 64], 64, (1 + expert * 0x1p-16F) / 64);
  }
  LoadedExperts op = load(spec);
  const Matrix y = op.run({64, normal_values(random_, 64, 1, 1)});
  expect_definition(spec, op.operand(1), y);
}

TEST_P(ExpertsTest, AddsToTheResidualAndReadsItsOwnNorm) {
  const ExpertsSpec spec = random_spec(random_, 256, {4, 2, 128, 128}, all(kF32), all(kF32));
  LoadedExperts op = load(spec);
  for (const int rows : {1, 5, 20}) {
    const Matrix y = op.run(random_rows(random_, rows, 256));
    Matrix residual = {256, normal_values(random_, y.values.size(), 30)};
    const Matrix sum = op.add(residual);
    std::ranges::transform(residual.values, y.values, residual.values.begin(), std::plus{});
    EXPECT_TRUE(same_bits(sum.values, residual.values));
    const Matrix normed = op.operand(rows);
    EXPECT_TRUE(
        matches(normed, ProjectionReference(device(), GetParam().cuda, 1).norm(spec.norm, sum)));
    expect_definition(spec, normed, op.run_normed(rows), 4);
  }
}

// With few experts each has many rows, and with many most have none or one.
TEST_P(ExpertsTest, ARowHasTheSameBitsAmongAnyOthers) {
  check(random_spec(random_, 640, {3, 2, 128, 128}, all(kIQ4_NL), {kQ8_0, kF16, kQ8_0}), 130, 43,
        {1, 4, 3, 16, 9, 1});
  check(random_spec(random_, 128, {24, 3, 128, 128}, all(kQ8_0), all(kBF16)), 70, 23,
        {1, 16, 9, 23, 17});
  check(random_spec(random_, 96, {40, 3, 32, 64}, all(kQ8_0), all(kBF16)), 130, 43, {1, 7, 40});
}

TEST_P(ExpertsTest, ARowThatIsNotFiniteSpoilsOnlyItself) {
  for (const int hidden : {21, 128}) {
    LoadedExperts op =
        load(random_spec(random_, 128, {5, 2, hidden, 128}, {kQ8_0, kQ8_0, kF32}, all(kF32)));
    for (const int rows : {20, 3}) {
      const Matrix x = random_rows(random_, rows, 128);
      const Matrix y = op.run(x);
      Matrix spoiled = x;
      spoiled.row(0)[40] = NAN;
      const Matrix got = op.run(spoiled);
      EXPECT_TRUE(all_nan(got.row(0)));
      EXPECT_TRUE(same_bits(got.last(rows - 1).values, y.last(rows - 1).values));
      EXPECT_TRUE(same_bits(op.run(x).values, y.values));
    }
  }
}

TEST_P(ExpertsTest, AnInfiniteLogitGivesNan) {
  ExpertsSpec spec = random_spec(random_, 64, {5, 2, 32, 32}, all(kF32), all(kF32));
  spec.router[3 * 64] = INFINITY;
  Matrix x = random_rows(random_, 2, 64);
  x.row(0)[0] = 1;
  x.row(1)[0] = -1;
  EXPECT_TRUE(all_nan(load(spec).run(x).values));
}

// Layers share their scratch, and a drafter's may have another shape.
TEST_P(ExpertsTest, OpsOfOneBackendLeaveEachOtherAlone) {
  LoadedExperts first = load(random_spec(random_, 64, {4, 2, 32, 32}, all(kQ8_0), all(kQ8_0)));
  const Matrix x = random_rows(random_, 3, 64);
  const Matrix y = first.run(x);
  check(random_spec(random_, 64, {4, 2, 32, 32}, all(kF32), all(kF32)), 20);
  check(random_spec(random_, 160, {9, 3, 64, 96}, all(kF32), all(kF32)), 3);
  EXPECT_TRUE(same_bits(first.run(x).values, y.values));
}

TEST_P(ExpertsTest, RefusesWhatItCannotRun) {
  const ExpertsSpec good = random_spec(random_, 256, {2, 2, 32, 32}, all(kQ8_0), all(kQ8_0));
  const auto expect_refusal = [&](const char* words, const auto& spoil) {
    ExpertsSpec spec = good;
    spoil(spec);
    EXPECT_THAT([&] { load(spec); }, ThrowsMessage<Error>(HasSubstr(words)));
  };
  expect_refusal("cannot use 3 of 2 experts", [](ExpertsSpec& spec) { spec.shape.used = 3; });
  expect_refusal("router has 511 values", [](ExpertsSpec& spec) { spec.router.pop_back(); });
  expect_refusal("gate is 64 x 256", [](ExpertsSpec& spec) { spec.shape.hidden = 64; });
  expect_refusal("rotated type MQ4", [](ExpertsSpec& spec) { spec.shared.up.type = kMQ4; });
}

LOCKSTEP_ON_EVERY_TARGET(ExpertsTest);

}  // namespace
}  // namespace lockstep::testing
