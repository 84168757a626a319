// The ops that pass a drafter's rows along: Tap, Gather and BlockConvolution.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "support/targets.h"
#include "support/values.h"

namespace lockstep::testing {
namespace {

constexpr Capacity kCapacity{
    .rows = 160, .outputs = 16, .slots = 8, .context = 256, .pages = 1, .drafts = 1};
constexpr double kOperandTolerance = 1e-3;  // of a row that is rounded to FP16
constexpr double kRowsTolerance = 1e-6;
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

using Values = std::vector<float>;
using Exact = std::vector<double>;

Step step_of(const std::vector<int>& lanes) {
  Step step;
  for (const int rows : lanes) {
    step.lanes.push_back({static_cast<int>(step.lanes.size()), 20, step.rows(), rows});
    step.tokens.resize(step.rows() + rows);
  }
  return step;
}

std::span<const float> row_of(const Values& values, int row, int width) {
  return std::span(values).subspan(size_t{1} * row * width, width);
}

Exact exact(std::span<const float> values) { return {values.begin(), values.end()}; }

Exact normed(Exact row, const Norm& norm) {
  const double mean = std::inner_product(row.begin(), row.end(), row.begin(), 0.0) / row.size();
  for (size_t i = 0; i < norm.gain.size(); ++i) {
    row[i] *= norm.gain[i] / std::sqrt(mean + norm.epsilon);
  }
  return row;
}

// A projection in a type that reads the CPU's 8-bit copy of an operand. It sees `operand` as it
// sees a fresh one that is written with the same values.
void expect_readable(Backend& backend, Random& random, const Operand& operand, int rows) {
  const Values values = operand.read(rows);
  const int width = static_cast<int>(values.size()) / rows;
  if (width % 32 != 0) return;
  const auto projection =
      backend.make_projection({{random_tensor(random, DType::kQ8_0, 32, width)}}, {});
  const auto fresh = backend.make_operand(width);
  const auto got = backend.make_rows(kCapacity.rows, 32);
  const auto expected = backend.make_rows(kCapacity.rows, 32);
  fresh->write(values);
  backend
      .make_program([&](const Step& step) {
        projection->run(step, operand, *got);
        projection->run(step, *fresh, *expected);
      })
      ->run(step_of({rows}));
  EXPECT_LT(relative_error(got->read(rows), exact(expected->read(rows))), 2 * kOperandTolerance);
}

class DrafterRowsTest : public DeviceTest {
 protected:
  Norm random_norm(int width) { return {normal_values(random_, width, 0.2F, 1), 0.1F}; }

  std::unique_ptr<Rows> random_rows(Backend& backend, int width) {
    auto rows = backend.make_rows(kCapacity.rows, width);
    rows->write(normal_values(random_, size_t{1} * kCapacity.rows * width));
    return rows;
  }

  // As a sublayer leaves it, with a scale of its own for each row.
  std::unique_ptr<Operand> normed_operand(Backend& backend, int width) {
    const auto op =
        backend.make_block_convolution({{width, 1, width}, Values(2 * width), random_norm(width)});
    Values values = normal_values(random_, size_t{1} * kCapacity.rows * width);
    for (size_t i = 0; i < values.size(); ++i) values[i] *= 1 + i / width % 7;
    const auto residual = backend.make_rows(kCapacity.rows, width);
    residual->write(values);
    const auto zeros = backend.make_rows(kCapacity.rows, width);
    const auto coefficients = backend.make_rows(kCapacity.rows, 2);
    auto operand = backend.make_operand(width);
    backend
        .make_program(
            [&](const Step& step) { op->after(step, *zeros, *coefficients, *residual, *operand); })
        ->run(step_of({kCapacity.rows}));
    return operand;
  }

  Random random_{11};
};

class TapTest : public DrafterRowsTest {};

TEST_P(TapTest, EachPlaceFillsItsOwnColumns) {
  constexpr int kRows = 139;
  for (const int width : {32, 96, 160, 384}) {
    const auto backend = device().open(kCapacity);
    const auto tap = backend->make_tap();
    const auto features = backend->make_operand(3 * width);
    const std::unique_ptr<Rows> residuals[] = {
        random_rows(*backend, width), random_rows(*backend, width), random_rows(*backend, width)};
    backend
        ->make_program([&](const Step& step) {
          for (const int place : {2, 0, 1}) tap->run(step, *residuals[place], place, *features);
        })
        ->run(step_of({kRows - 1, 1}));
    const Values got = features->read(kRows);
    for (int place = 0; place < 3; ++place) {
      const Values expected = residuals[place]->read(kRows);
      for (int row = 0; row < kRows; ++row) {
        ASSERT_LT(relative_error(row_of(got, 3 * row + place, width),
                                 exact(row_of(expected, row, width))),
                  kOperandTolerance)
            << "width " << width << ", place " << place << ", row " << row;
      }
    }
    expect_readable(*backend, random_, *features, kRows);
  }
}

class GatherTest : public DrafterRowsTest {
 protected:
  // All lanes but the second draw from their last rows, which a single step has for its sources.
  void check(int lead_width, int width, bool with_gain) {
    SCOPED_TRACE(::testing::Message() << lead_width << " || " << width << ", gain " << with_gain);
    const auto backend = device().open(kCapacity);
    const Norm norm = with_gain ? random_norm(width) : Norm{};
    const auto gather = backend->make_gather(norm);
    const auto sampler = backend->make_sampler({32, 32});
    const auto selector = backend->make_selector(*sampler, {});
    const auto steps = backend->make_draft_steps(*sampler, *selector);
    const auto logits = random_rows(*backend, 32);
    const auto lead = lead_width > 0 ? normed_operand(*backend, lead_width) : nullptr;
    const auto x = normed_operand(*backend, width);
    const auto out = backend->make_operand(lead_width + width);
    const auto residual = random_rows(*backend, width);

    Step step = step_of({5, 9, 1, 12});
    step.lookahead = 1;
    std::vector<int> sources;
    for (Lane& lane : step.lanes) {
      sampler->start(lane.slot, {.temperature = 0}, {}, {});
      if (lane.slot == 1) continue;
      lane.looks_ahead = true;
      sources.push_back(lane.first_row + lane.rows - 1);
      step.outputs.push_back({sources.back(), lane.slot, lane.position + lane.rows});
    }
    backend
        ->make_program([&](const Step& given) {
          sampler->run(given, *logits);
          gather->run(steps->single(given, 0), lead.get(), *x, *out, *residual);
        })
        ->run(step);

    const int rows = static_cast<int>(sources.size());
    const Values got = out->read(rows);
    for (int row = 0; row < rows; ++row) {
      const auto values = row_of(got, row, lead_width + width);
      const Exact source = exact(row_of(x->read(step.rows()), sources[row], width));
      EXPECT_LT(relative_error(values.last(width), normed(source, norm)), kOperandTolerance)
          << "row " << row;
      if (!lead) continue;
      EXPECT_LT(relative_error(values.first(lead_width),
                               exact(row_of(lead->read(rows), row, lead_width))),
                kOperandTolerance)
          << "the lead of row " << row;
    }
    EXPECT_EQ(std::ranges::count(residual->read(rows + 1), 0.0F), rows * width);
    expect_readable(*backend, random_, *out, rows);
  }
};

TEST_P(GatherTest, MatchesTheDefinition) {
  check(256, 256, true);
  check(96, 160, true);
  check(300, 20, true);
  check(128, 200, false);
  check(0, 480, false);
  check(0, 5376, true);
}

class BlockConvolutionTest : public DrafterRowsTest {
 protected:
  struct Results {
    Values before, residual, normed;
  };

  void open(BlockConvolutionShape shape) {
    spec_.shape = shape;
    spec_.base = normal_values(random_, 2 * shape.taps * shape.width);
    spec_.norm = random_norm(shape.width);
    backend_ = device().open(kCapacity);
  }

  // Both sides, of which the first reads `x`.
  Results run(const Step& step, const Operand& x, const Values& u, const Values& coefficients,
              const Values& start) {
    const int width = spec_.shape.width;
    const auto op = backend_->make_block_convolution(spec_);
    const auto rows_of = [&](const Values& values, int columns) {
      auto rows = backend_->make_rows(kCapacity.rows, columns);
      rows->write(Values(size_t{1} * kCapacity.rows * columns, kNan));
      rows->write(values);
      return rows;
    };
    const auto sublayer = rows_of(u, width);
    const auto filter = rows_of(coefficients, spec_.shape.coefficients());
    const auto residual = rows_of(start, width);
    const auto before = backend_->make_operand(width);
    const auto after = backend_->make_operand(width);
    backend_
        ->make_program([&](const Step& given) {
          op->before(given, x, *filter, *before);
          op->after(given, *sublayer, *filter, *residual, *after);
        })
        ->run(step);
    const int rows = step.rows();
    if (!std::isnan(u.front())) expect_readable(*backend_, random_, *before, rows);
    return {before->read(rows), residual->read(rows), after->read(rows)};
  }

  Exact convolved(int side, const Values& in, const Values& coefficients, const Lane& lane,
                  int row) const {
    const auto [width, taps, group_size] = spec_.shape;
    const auto own = row_of(coefficients, row, spec_.shape.coefficients());
    Exact sums(width);
    for (int tap = 0; tap < taps && row - tap >= lane.first_row; ++tap) {
      for (int i = 0; i < width; ++i) {
        const double weight = 1.0 * spec_.base[(side * taps + tap) * width + i] +
                              own[(side * taps + tap) * spec_.shape.groups() + i / group_size];
        sums[i] += weight * row_of(in, row - tap, width)[i];
      }
    }
    return sums;
  }

  void check(const Step& step) {
    const int width = spec_.shape.width;
    const auto x = normed_operand(*backend_, width);
    const Values xs = x->read(step.rows());
    const Values u = normal_values(random_, xs.size());
    const Values start = normal_values(random_, xs.size());
    const Values coefficients = normal_values(random_, step.rows() * spec_.shape.coefficients());
    const Results got = run(step, *x, u, coefficients, start);
    for (const Lane& lane : step.lanes) {
      for (int row = lane.first_row; row < lane.first_row + lane.rows; ++row) {
        SCOPED_TRACE(::testing::Message() << "width " << width << ", " << spec_.shape.taps
                                          << " taps, lane " << lane.slot << ", row " << row);
        ASSERT_LT(relative_error(row_of(got.before, row, width),
                                 convolved(0, xs, coefficients, lane, row)),
                  kOperandTolerance);
        Exact sums = convolved(1, u, coefficients, lane, row);
        for (int i = 0; i < width; ++i) sums[i] += row_of(start, row, width)[i];
        ASSERT_LT(relative_error(row_of(got.residual, row, width), sums), kRowsTolerance);
        ASSERT_LT(relative_error(row_of(got.normed, row, width), normed(sums, spec_.norm)),
                  kOperandTolerance);
      }
    }
  }

  BlockConvolutionSpec spec_;
  std::unique_ptr<Backend> backend_;
};

TEST_P(BlockConvolutionTest, EveryWidthOfBlockMatchesTheDefinition) {
  open({256, 2, 16});
  for (int rows = 2; rows <= kMaxTreeRows; ++rows) {
    ASSERT_NO_FATAL_FAILURE(check(step_of({rows, rows, rows})));
  }
}

TEST_P(BlockConvolutionTest, EveryShapeMatchesTheDefinition) {
  for (const BlockConvolutionShape shape :
       {BlockConvolutionShape{64, 1, 64}, {150, 3, 5}, {160, 8, 1}, {5120, 2, 16}}) {
    open(shape);
    ASSERT_NO_FATAL_FAILURE(check(step_of({13, 1, 5, 16})));
  }
}

TEST_P(BlockConvolutionTest, ALaneHasTheSameBitsAfterOneOfNan) {
  constexpr int kWidth = 160, kRows = 7;
  for (const int taps : {2, 4}) {
    open({kWidth, taps, 8});
    const Values own[] = {normal_values(random_, kRows * kWidth),
                          normal_values(random_, kRows * kWidth),
                          normal_values(random_, kRows * spec_.shape.coefficients())};
    // The lane's results when it follows `skipped` rows of NaN.
    const auto results = [&](int skipped) {
      const auto shifted = [&](Values values) {
        values.insert(values.begin(), values.size() / kRows * skipped, kNan);
        return values;
      };
      const auto x = backend_->make_operand(kWidth);
      x->write(shifted(own[0]));
      Results all = run(skipped > 0 ? step_of({skipped, kRows}) : step_of({kRows}), *x,
                        shifted(own[1]), shifted(own[2]), shifted(own[0]));
      for (Values* values : {&all.before, &all.residual, &all.normed}) {
        values->erase(values->begin(), values->end() - kRows * kWidth);
      }
      return all;
    };
    const Results alone = results(0), among = results(5);
    EXPECT_TRUE(same_bits(alone.before, among.before)) << taps << " taps";
    EXPECT_TRUE(same_bits(alone.residual, among.residual)) << taps << " taps";
    EXPECT_TRUE(same_bits(alone.normed, among.normed)) << taps << " taps";
  }
}

LOCKSTEP_ON_EVERY_TARGET(TapTest);
LOCKSTEP_ON_EVERY_TARGET(GatherTest);
LOCKSTEP_ON_EVERY_TARGET(BlockConvolutionTest);

}  // namespace
}  // namespace lockstep::testing
