// The projections with 8-bit activations for the rows of prompts.
#include <algorithm>
#include <array>
#include <cmath>

#include "formats/codec.h"
#include "ops/projection_reference.h"
#include "support/targets.h"
#include "support/values.h"

namespace lockstep::testing {
namespace {

constexpr Capacity kCapacity{.rows = 320, .outputs = 16, .slots = 16, .context = 320, .pages = 5};
constexpr std::array<int32_t, 5> kPages{0, 1, 2, 3, 4};
constexpr int kRows = 303;

// The last row has an output too.
Step step_of(int replies, int rows) {
  Step step{.tokens = std::vector<Token>(rows)};
  for (int i = 0; i < replies; ++i) {
    step.lanes.push_back({.slot = i, .first_row = i, .rows = 1, .pages = kPages, .replying = true});
    step.outputs.push_back({.row = i, .slot = i, .position = 1});
  }
  step.lanes.push_back(
      {.slot = replies, .first_row = replies, .rows = rows - replies, .pages = kPages});
  step.outputs.push_back({.row = rows - 1, .slot = replies, .position = rows - replies});
  return step;
}

Matrix rows_of(const Matrix& all, int first, int count) {
  const auto start = all.values.begin() + ptrdiff_t{first} * all.width;
  return {all.width, {start, start + ptrdiff_t{count} * all.width}};
}

// The most that rounding to 8 bits moves each value, where runs of `group` share a scale.
std::vector<double> rounding_of(std::span<const float> values, size_t group) {
  std::vector<double> errors;
  for (size_t first = 0; first < values.size(); first += group) {
    const auto run = values.subspan(first, std::min(group, values.size() - first));
    const auto [least, most] = std::ranges::minmax(run);
    const double largest = std::max(-least, most);
    errors.insert(errors.end(), run.size(), largest / 254);
  }
  return errors;
}

// Of every `stride`-th weight row. The terms' errors are independent, so their squares add.
ExpectedRows byte_products(std::span<const Tensor> parts, const Matrix& operand, int stride) {
  ExpectedRows rows(operand.rows());
  std::vector<float> w(operand.width);
  for (const Tensor& part : parts) {
    const Matrix x = input_of_blocks(part, operand);
    std::vector<std::vector<double>> x_errors(x.rows());
    for (int row = 0; row < x.rows(); ++row) x_errors[row] = rounding_of(x.row(row), 128);
    const size_t first = rows[0].size();
    for (auto& row : rows) row.resize(first + part.rows);
    for (int64_t out = part.rows - 1; out >= 0; out -= stride) {
      decode(part.type, part.row(out), w);
      const std::vector<double> w_errors = rounding_of(w, w.size());
      for (int row = 0; row < x.rows(); ++row) {
        double sum = 0, variance = 0;
        for (int i = 0; i < x.width; ++i) {
          const double value = x.row(row)[i], error = x_errors[row][i];
          sum += w[i] * value;
          variance += w[i] * error * w[i] * error +
                      w_errors[i] * w_errors[i] * (value * value + error * error);
        }
        rows[row][first + out] = {sum, std::sqrt(variance)};
      }
    }
  }
  return rows;
}

// A sublayer's end, a feed-forward layer, a projection of several types, and a head.
struct Layers {
  Tensor out;
  std::array<Tensor, 2> gate_up;
  Tensor down;
  std::array<Tensor, 3> side;
  Norm norm;
  std::vector<float> bias;

  int width() const { return static_cast<int>(down.rows); }
  int hidden() const { return static_cast<int>(down.columns); }
};

// What flows through the layers. Each fused op has a plain projection of its weights beside it.
enum Result : uint8_t {
  kInput,
  kOutProduct,
  kNormed,
  kGateUpProduct,
  kHidden,
  kDownProduct,
  kResidual,
  kLastNormed,
  kSideProduct,
  kResults
};
struct Results : std::array<Matrix, kResults> {
  Matrix logits;
};

class Chain {
 public:
  Chain(Device& device, const Layers& layers) : backend_(device.open(kCapacity)), layers_(layers) {}

  // `in` is both the first operand and the first residual.
  Results run(const Matrix& in, int replies) {
    const auto read = [&](const Activations& from, int width) {
      return Matrix{width, from.read(in.rows())};
    };
    Results results;
    x_->write(in.values);
    residual_->write(in.values);
    results[kInput] = read(*x_, width_);
    program_->run(step_of(replies, in.rows()));
    results[kNormed] = read(*normed_, width_);
    results[kHidden] = read(*hidden_, layers_.hidden());
    results[kResidual] = read(*residual_, width_);
    results[kLastNormed] = read(*x_, width_);
    for (const Plain& plain : plain_) results[plain.result] = read(*plain.out, plain.width);
    results.logits = {layers_.hidden(), logits_->read(replies + 1)};
    return results;
  }

 private:
  struct Plain {
    Result result;
    int width;
    std::unique_ptr<Projection> op;
    std::unique_ptr<Rows> out;

    void run(const Step& step, const Operand& x) const { op->run(step, x, *out); }
  };

  Plain plain(Result result, std::span<const Tensor> parts, std::span<const float> bias = {}) {
    int width = 0;
    for (const Tensor& part : parts) width += static_cast<int>(part.rows);
    return {result, width, backend_->make_projection(parts, bias),
            backend_->make_rows(kCapacity.rows, width)};
  }

  // The last op refills the first operand, whose bytes the next step must not take for its own.
  void pass(const Step& step) {
    plain_[0].run(step, *x_);
    out_->run(step, *x_, *residual_, *normed_);
    plain_[1].run(step, *normed_);
    gate_->run(step, *normed_, *hidden_);
    plain_[2].run(step, *hidden_);
    down_->run(step, *hidden_, *residual_, *x_);
    plain_[3].run(step, *x_);
    head_->run(step, *x_, *logits_);
  }

  std::unique_ptr<Backend> backend_;
  const Layers& layers_;
  int width_ = layers_.width();
  std::array<Plain, 4> plain_{
      plain(kOutProduct, {&layers_.out, 1}), plain(kGateUpProduct, layers_.gate_up),
      plain(kDownProduct, {&layers_.down, 1}), plain(kSideProduct, layers_.side, layers_.bias)};
  std::unique_ptr<ResidualProjection> out_ =
      backend_->make_residual_projection(layers_.out, layers_.norm);
  std::unique_ptr<GatedProjection> gate_ =
      backend_->make_gated_projection(layers_.gate_up[0], layers_.gate_up[1]);
  std::unique_ptr<ResidualProjection> down_ =
      backend_->make_residual_projection(layers_.down, layers_.norm);
  std::unique_ptr<Head> head_ = backend_->make_head(backend_->make_token_table(layers_.gate_up[0]));
  std::unique_ptr<Operand> x_ = backend_->make_operand(width_);
  std::unique_ptr<Operand> normed_ = backend_->make_operand(width_);
  std::unique_ptr<Operand> hidden_ = backend_->make_operand(layers_.hidden());
  std::unique_ptr<Rows> residual_ = backend_->make_rows(kCapacity.rows, width_);
  std::unique_ptr<Rows> logits_ = backend_->make_rows(kCapacity.outputs, layers_.hidden());
  std::unique_ptr<Program> program_ = backend_->make_program([this](auto& step) { pass(step); });
};

// Whether `count` rows of `got` from `first` on are those of `expected` from `expected_first` on.
::testing::AssertionResult same_rows(const Results& got, int first, const Results& expected,
                                     int expected_first, int count) {
  for (int result = 0; result < kResults; ++result) {
    if (!same_bits(rows_of(got[result], first, count).values,
                   rows_of(expected[result], expected_first, count).values)) {
      return ::testing::AssertionFailure() << "result " << result << " differs";
    }
  }
  return ::testing::AssertionSuccess();
}

// The largest relative error of a row against value(row, column).
template <class Value>
double worst_row(const Matrix& got, const Value& value) {
  double worst = 0;
  std::vector<double> expected(got.width);
  for (int row = 0; row < got.rows(); ++row) {
    for (int i = 0; i < got.width; ++i) expected[i] = value(row, i);
    worst = std::max(worst, relative_error(got.row(row), expected));
  }
  return worst;
}

class ProjectionBytesTest : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (IsSkipped()) return;
    if (GetParam().portable) GTEST_SKIP() << "the portable kernels have one arithmetic";
    bytes_ = open_device({.prefill_activations = 8});
  }

  Layers layers(DType type, int width, int hidden, DType up_type) {
    const auto weights = [&](DType of, int rows) {
      return with_usual_scales(random_tensor(random_, of, rows, width));
    };
    return {weights(type, width),
            {weights(type, hidden), weights(up_type, hidden)},
            with_usual_scales(random_tensor(random_, type, width, hidden)),
            {weights(type, 137), weights(type == DType::kF32 ? DType::kF16 : DType::kF32, 48),
             weights(type, 131 + width / 128 % 2)},
            {normal_values(random_, width, 0.3F, 1), 1e-2F},
            normal_values(random_, 316 + width / 128 % 2)};
  }

  // A row's groups differ in size, and some are zero.
  Matrix input(int width) {
    Matrix in{width, normal_values(random_, static_cast<size_t>(kRows) * width)};
    for (int row = 0; row < kRows; ++row) {
      for (int i = 0; i < width; ++i) {
        const int kind = (row + i / 128) % 5;
        in.row(row)[i] *= kind == 4 && i >= 128 ? 0 : std::ldexp(1.0F, 2 * kind - 5);
      }
    }
    return in;
  }

  void check(const Layers& layers, int stride) {
    constexpr int kReplies = 3;
    const Matrix in = input(layers.width());
    const Results got = Chain(*bytes_, layers).run(in, kReplies);
    const auto products = [&](std::span<const Tensor> parts, Result x) {
      return byte_products(parts, got[x], stride);
    };
    EXPECT_TRUE(matches(got[kOutProduct], products({&layers.out, 1}, kInput)));
    EXPECT_TRUE(matches(got[kGateUpProduct], products(layers.gate_up, kNormed)));
    EXPECT_TRUE(matches(got[kDownProduct], products({&layers.down, 1}, kHidden)));
    EXPECT_TRUE(matches(got[kSideProduct],
                        ProjectionReference::add(products(layers.side, kLastNormed),
                                                 {got[kSideProduct].width, layers.bias})));
    check_epilogues(layers, in, got);

    const ProjectionReference fine(*bytes_, GetParam().cuda, stride);
    EXPECT_TRUE(matches(got[kLastNormed], fine.norm(layers.norm, got[kResidual])));
    EXPECT_TRUE(matches(got.logits.last(1),
                        fine.project({layers.gate_up.data(), 1}, got[kLastNormed].last(1))));
  }

  // Against the plain projections, which round alike.
  static void check_epilogues(const Layers& layers, const Matrix& in, const Results& got) {
    const auto swiglu = [&](int row, int i) {
      const auto both = got[kGateUpProduct].row(row);
      return both[i] / (1 + std::exp(-double{both[i]})) * both[layers.hidden() + i];
    };
    const auto sum = [&](int row, int i) {
      return double{in.row(row)[i]} + got[kOutProduct].row(row)[i] + got[kDownProduct].row(row)[i];
    };
    EXPECT_LT(worst_row(got[kHidden], swiglu), GetParam().cuda ? 1e-3 : 2e-2);
    EXPECT_LT(worst_row(got[kResidual], sum), 1e-6);
  }

  void check_bits(const Layers& weights) {
    SCOPED_TRACE(traits(weights.out.type).name);
    const Matrix in = input(weights.width());
    Chain chain(*bytes_, weights);
    const Results prompt = chain.run(in, 0);
    const Results fine = Chain(device(), weights).run(in, 15);
    for (const int replies : {1, 8, 15}) {
      const Results mixed = chain.run(in, replies);
      EXPECT_TRUE(same_rows(mixed, 0, fine, 0, replies)) << replies << " replies";
      EXPECT_TRUE(same_rows(mixed, replies, prompt, replies, kRows - replies))
          << "after " << replies << " replies";
    }
    for (const auto& [first, count] : {std::pair{302, 1}, {77, 1}, {5, 64}, {100, 129}}) {
      EXPECT_TRUE(same_rows(chain.run(rows_of(in, first, count), 0), 0, prompt, first, count))
          << count << " rows from " << first;
    }

    const bool has_bytes = std::ranges::any_of(bytes_->routes(), [](const RouteInfo& route) {
      return route.name == "byte-gemm" && route.usable;
    });
    EXPECT_NE(static_cast<bool>(same_rows(prompt, kRows - 1, fine, kRows - 1, 1)), has_bytes);
  }

  Random random_{11};
  std::unique_ptr<Device> bytes_;
};

TEST_P(ProjectionBytesTest, EveryTypeKeepsItsBounds) {
  for (const TypeTraits& type : kTypes) {
    SCOPED_TRACE(type.name);
    const int block = type.block_values;
    check(layers(type.type,
                 block == 256  ? 256
                 : block == 32 ? 416
                               : 134,
                 block == 256  ? 768
                 : block == 32 ? 160
                               : 203,
                 type.type),
          7);
  }
}

TEST_P(ProjectionBytesTest, UnfusedOpsKeepTheirBounds) {
  check(layers(DType::kF16, 33, 7, DType::kBF16), 1);
  check(layers(DType::kQ4_K, 256, 512, DType::kQ6_K), 7);
}

TEST_P(ProjectionBytesTest, PartsWithUnequalRotationsKeepTheirBounds) {
  check(layers(DType::kMQ4V2, 256, 256, DType::kQ4_K), 7);
  Layers unequal = layers(DType::kMQ4V2, 512, 256, DType::kMQ4V2);
  unequal.gate_up[1].column_scales = random_column_scales(random_, 512);
  unequal.side[2].column_scales.clear();
  check(unequal, 7);
}

// The gate and up do not fit in the scratch together, and a block has several tiles.
TEST_P(ProjectionBytesTest, LargeLayerKeepsItsBounds) {
  if (!GetParam().cuda || GetParam().ampere) GTEST_SKIP() << "only byte-gemm has a scratch";
  check(layers(DType::kIQ4_XS, 5120, 18432, DType::kIQ4_XS), 997);
}

TEST_P(ProjectionBytesTest, RowsKeepTheirBitsInAnyStep) {
  check_bits(layers(DType::kQ8_0, 416, 160, DType::kQ8_0));
  check_bits(layers(DType::kMQ4V2, 512, 256, DType::kMQ4V2));
}

TEST_P(ProjectionBytesTest, NanStaysInItsRow) {
  if (!GetParam().cuda) GTEST_SKIP() << "the CPU's operands cannot hold NaN";
  const Layers weights = layers(DType::kQ8_0, 416, 160, DType::kQ8_0);
  Matrix in = input(weights.width());
  Chain chain(*bytes_, weights);
  const Results clean = chain.run(in, 0);
  in.row(0)[200] = NAN;
  const Results got = chain.run(in, 0);
  EXPECT_TRUE(std::isnan(got[kOutProduct].row(0)[0]));
  EXPECT_TRUE(std::isnan(got[kSideProduct].row(0)[0]));
  EXPECT_TRUE(same_rows(got, 1, clean, 1, kRows - 1));
}

LOCKSTEP_ON_EVERY_TARGET(ProjectionBytesTest);

}  // namespace
}  // namespace lockstep::testing
