#include "ops/experts.h"

#include <gmock/gmock.h>

#include <cmath>
#include <numeric>

#include "base/error.h"
#include "formats/codec.h"
#include "ops/projection_cases.h"
#include "support/targets.h"

namespace lockstep::testing {
namespace {

using enum DType;
using projections::kCapacity;
using projections::step_of;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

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

// The definition, in FP64.
class NaiveExperts {
 public:
  explicit NaiveExperts(const ExpertsSpec& spec) : spec_(spec) {}

  std::vector<double> operator()(std::span<const float> row) const {
    const std::vector<double> x(row.begin(), row.end());
    const std::vector<double> logits = times(spec_.router, x);
    std::vector<int> chosen(logits.size());
    std::iota(chosen.begin(), chosen.end(), 0);
    std::ranges::sort(chosen, {}, [&](int expert) { return std::pair(-logits[expert], expert); });
    chosen.resize(spec_.shape.used);
    double total = 0;
    for (const int expert : chosen) total += std::exp(logits[expert]);

    std::vector<double> y(x.size());
    for (const int expert : chosen) {
      add_expert(spec_.routed, expert, std::exp(logits[expert]) / total, x, y);
    }
    add_expert(spec_.shared, 0, sigmoid(times(spec_.shared_gate, x)[0]), x, y);
    return y;
  }

 private:
  static double sigmoid(double value) { return 1 / (1 + std::exp(-value)); }

  static std::vector<double> times(std::span<const float> matrix, std::span<const double> x) {
    std::vector<double> out(matrix.size() / x.size());
    for (size_t i = 0; i < out.size(); ++i) {
      out[i] = std::inner_product(x.begin(), x.end(), &matrix[i * x.size()], 0.0);
    }
    return out;
  }

  static std::vector<float> slice(const Tensor& matrix, int expert, size_t rows) {
    std::vector<float> values(rows * matrix.columns);
    const size_t bytes = rows * matrix.row_bytes();
    decode(matrix.type, matrix.bytes.subspan(expert * bytes, bytes), values);
    return values;
  }

  static void add_expert(const ExpertWeights& weights, int expert, double weight,
                         std::span<const double> x, std::span<double> y) {
    const size_t size = weights.down.columns;
    const std::vector<double> gate = times(slice(weights.gate, expert, size), x);
    std::vector<double> hidden = times(slice(weights.up, expert, size), x);
    for (size_t i = 0; i < size; ++i) hidden[i] *= gate[i] * sigmoid(gate[i]);
    const std::vector<double> out = times(slice(weights.down, expert, y.size()), hidden);
    for (size_t i = 0; i < y.size(); ++i) y[i] += weight * out[i];
  }

  const ExpertsSpec& spec_;
};

// An op in programs that are replayed. Rows past a step's own hold NaN.
class LoadedExperts {
 public:
  LoadedExperts(Backend& backend, const ExpertsSpec& spec)
      : width_(spec.width()),
        op_(backend.make_experts(spec)),
        x_(backend.make_operand(width_)),
        out_(backend.make_rows(kCapacity.rows, width_)),
        run_(backend.make_program([this](const Step& step) { op_->run(step, *x_, *out_); })),
        add_(backend.make_program([this](const Step& step) { op_->add(step, *x_, *out_, *x_); })) {}

  Matrix operand(int rows) const { return {width_, x_->read(rows)}; }

  void write(const Matrix& x) { fill(*x_, x); }
  Matrix run(int rows) { return through(*run_, rows, {width_}); }
  Matrix run(const Matrix& x) {
    write(x);
    return run(x.rows());
  }
  // The operand becomes the norm of the result.
  Matrix add(const Matrix& residual) { return through(*add_, residual.rows(), residual); }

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
  std::unique_ptr<Program> run_, add_;
};

class ExpertsTest : public DeviceTest {
 protected:
  LoadedExperts load(const ExpertsSpec& spec) {
    Capacity capacity = kCapacity;
    capacity.drafts = kMaxDrafts;
    if (!backend_) backend_ = device().open(capacity);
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

  void check(const ExpertsSpec& spec, int rows, int stride = 1) {
    LoadedExperts op = load(spec);
    const Matrix y = op.run(random_rows(random_, rows, spec.width()));
    expect_definition(spec, op.operand(rows), y, stride);
  }

  Random random_{12};

 private:
  std::unique_ptr<Backend> backend_;
};

TEST_P(ExpertsTest, EveryTypeMatchesTheDefinition) {
  for (const TypeTraits& type : kTypes) {
    if (type.rotated) continue;
    SCOPED_TRACE(type.name);
    check(random_spec(random_, 256, {3, 2, 256, 32}, all(type.type), {type.type, type.type, kF16}),
          2);
  }
}

TEST_P(ExpertsTest, EachMatrixMayHaveItsOwnType) {
  const ExpertsSpec spec =
      random_spec(random_, 512, {3, 2, 96, 256}, {kQ4_K, kIQ4_XS, kQ5_1}, {kQ8_0, kBF16, kQ6_K});
  check(spec, 3);
  check(spec, 70, 23);
}

// Flash-Next's 640 columns end in the middle of a block of 256.
TEST_P(ExpertsTest, ShapesNeedNotFillTiles) {
  const ExpertsSpec halved =
      random_spec(random_, 160, {3, 2, 640, 384}, all(kIQ4_NL), {kQ8_0, kQ8_0, kQ5_1});
  const ExpertsSpec odd = random_spec(random_, 75, {5, 5, 21, 9}, all(kF32), all(kBF16));
  for (const int rows : {2, 70}) {
    check(halved, rows, 23);
    check(odd, rows);
  }
}

TEST_P(ExpertsTest, ChoosesAmongTheMostExperts) {
  const ExpertsSpec spec = random_spec(
      random_, 32, {ExpertsShape::kMaxCount, ExpertsShape::kMaxUsed, 8, 8}, all(kF16), all(kF16));
  check(spec, 2);
  check(spec, 20);
}

TEST_P(ExpertsTest, TiesGoToTheLowerIndex) {
  ExpertsSpec spec = random_spec(random_, 64, {70, 3, 32, 32}, all(kF32), all(kF32));
  for (size_t i = 2 * 64; i < spec.router.size(); ++i) spec.router[i] = spec.router[i % (2 * 64)];
  check(spec, 6);
}

TEST_P(ExpertsTest, AddsToTheResidualAndReadsItsOwnNorm) {
  const ExpertsSpec spec = random_spec(random_, 160, {6, 2, 32, 64}, all(kF32), all(kF32));
  LoadedExperts op = load(spec);
  for (const int rows : {1, 5, 70}) {
    const Matrix y = op.run(random_rows(random_, rows, 160));
    Matrix residual = {160, normal_values(random_, y.values.size(), 30)};
    const Matrix sum = op.add(residual);
    std::ranges::transform(residual.values, y.values, residual.values.begin(), std::plus{});
    EXPECT_TRUE(same_bits(sum.values, residual.values));
    const Matrix normed = op.operand(rows);
    EXPECT_TRUE(
        matches(normed, ProjectionReference(device(), GetParam().cuda, 1).norm(spec.norm, sum)));
    expect_definition(spec, normed, op.run(rows));
  }
}

// With few experts each has many rows, and with many most have none or one.
TEST_P(ExpertsTest, ARowHasTheSameBitsAmongAnyOthers) {
  for (const ExpertsSpec& spec :
       {random_spec(random_, 288, {3, 2, 160, 32}, all(kIQ4_NL), {kQ8_0, kF16, kQ8_0}),
        random_spec(random_, 96, {40, 3, 32, 64}, all(kQ8_0), all(kBF16))}) {
    LoadedExperts op = load(spec);
    const Matrix x = random_rows(random_, 150, spec.width());
    const Matrix y = op.run(x);
    expect_definition(spec, op.operand(x.rows()), y, 37);
    for (const int rows : {1, 4, 3, 16, 9, 17, 40, 1}) {
      EXPECT_TRUE(same_bits(op.run(x.last(rows)).values, y.last(rows).values)) << rows << " rows";
    }
  }
}

TEST_P(ExpertsTest, ARowThatIsNotFiniteSpoilsOnlyItself) {
  const ExpertsSpec spec =
      random_spec(random_, 96, {5, 2, 24, 32}, {kQ8_0, kQ8_0, kF32}, all(kF32));
  LoadedExperts op = load(spec);
  for (const int rows : {3, 70}) {
    const Matrix x = random_rows(random_, rows, 96);
    const Matrix y = op.run(x);
    Matrix spoiled = x;
    spoiled.row(0)[40] = NAN;
    const Matrix got = op.run(spoiled);
    EXPECT_TRUE(std::ranges::all_of(got.row(0), [](float value) { return std::isnan(value); }));
    EXPECT_TRUE(same_bits(got.last(rows - 1).values, y.last(rows - 1).values));
    EXPECT_TRUE(same_bits(op.run(x).values, y.values));
  }
}

TEST_P(ExpertsTest, AnInfiniteLogitGivesNan) {
  ExpertsSpec spec = random_spec(random_, 64, {5, 2, 32, 32}, all(kF32), all(kF32));
  spec.router[3 * 64] = INFINITY;
  Matrix x = random_rows(random_, 2, 64);
  x.row(0)[0] = 1;
  x.row(1)[0] = -1;
  EXPECT_TRUE(
      std::ranges::all_of(load(spec).run(x).values, [](float value) { return std::isnan(value); }));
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
