#include "ops/projection_reference.h"

#include <algorithm>
#include <cmath>

#include "formats/codec.h"

namespace lockstep::testing {
namespace {

constexpr size_t kGroup = 32;  // values that may share a scale
constexpr double kFp32Rounding = 0x1p-23;

std::vector<float> decode_row(const Tensor& weights, int64_t row) {
  std::vector<float> values(weights.columns);
  decode(weights.type, weights.row(row), values);
  return values;
}

std::vector<double> group_squares(std::span<const float> values) {
  std::vector<double> sums((values.size() + kGroup - 1) / kGroup);
  for (size_t i = 0; i < values.size(); ++i) sums[i / kGroup] += double{values[i]} * values[i];
  return sums;
}

double dot(std::span<const float> a, std::span<const float> b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += double{a[i]} * b[i];
  return sum;
}

// The size that a dot product has when its terms' signs are random.
double typical_dot(std::span<const double> a_squares, std::span<const double> b_squares,
                   size_t columns) {
  double sum = 0;
  for (size_t group = 0; group < a_squares.size(); ++group) {
    sum += a_squares[group] * b_squares[group] / std::min(kGroup, columns - group * kGroup);
  }
  return std::sqrt(sum);
}

}  // namespace

void ProjectionReference::append_products(const Tensor& weights, const Matrix& x,
                                          ExpectedRows& rows) const {
  const size_t first = rows[0].size();
  std::vector<std::vector<double>> x_squares(x.rows());
  for (int row = 0; row < x.rows(); ++row) {
    rows[row].resize(first + weights.rows);
    x_squares[row] = group_squares(x.row(row));
  }
  const double relative = rounding(traits(weights.type).block_values > 1);
  for (int64_t out = weights.rows - 1; out >= 0; out -= stride_) {
    const std::vector<float> w = decode_row(weights, out);
    const std::vector<double> w_squares = group_squares(w);
    for (int row = 0; row < x.rows(); ++row) {
      rows[row][first + out] = {dot(w, x.row(row)),
                                relative * typical_dot(w_squares, x_squares[row], w.size())};
    }
  }
}

void ProjectionReference::round_as_operand(std::span<Expected> row) const {
  constexpr double kFinestStep = 1e-6;  // of FP16, when its range reaches 10^6
  for (size_t first = 0; first < row.size(); first += kGroup) {
    const auto group = row.subspan(first, std::min(kGroup, row.size() - first));
    double largest = 0;
    for (const Expected& each : group) largest = std::max(largest, std::abs(each.value));
    for (Expected& each : group) {
      if (each.slack < 0) continue;
      each.slack += kFinestStep + (cuda_ ? rounding(false) * std::abs(each.value) : largest / 254);
    }
  }
}

ExpectedRows ProjectionReference::project(std::span<const Tensor> parts, const Matrix& x) const {
  ExpectedRows rows(x.rows());
  for (const Tensor& part : parts) append_products(part, x, rows);
  return rows;
}

ExpectedRows ProjectionReference::gate(const Tensor& gate, const Tensor& up,
                                       const Matrix& x) const {
  ExpectedRows rows = project({&gate, 1}, x);
  const ExpectedRows ups = project({&up, 1}, x);
  for (size_t row = 0; row < rows.size(); ++row) {
    for (size_t i = 0; i < rows[row].size(); ++i) {
      const Expected g = rows[row][i];
      const Expected u = ups[row][i];
      if (g.slack < 0) continue;
      const double silu = g.value / (1 + std::exp(-g.value));
      // The slope of silu is about one at most.
      rows[row][i] = {silu * u.value,
                      g.slack * (std::abs(u.value) + u.slack) + std::abs(silu) * u.slack};
    }
    round_as_operand(rows[row]);
  }
  return rows;
}

ExpectedRows ProjectionReference::norm(const Norm& norm, const Matrix& x) const {
  ExpectedRows rows(x.rows());
  for (int row = 0; row < x.rows(); ++row) {
    const double size = std::sqrt(dot(x.row(row), x.row(row)) / x.width + norm.epsilon);
    for (int i = 0; i < x.width; ++i) {
      // A back end may round before it divides, so a small row has a coarser finest step.
      rows[row].push_back({double{norm.gain[i]} * x.row(row)[i] / size, 1e-6 / size});
    }
    round_as_operand(rows[row]);
  }
  return rows;
}

ExpectedRows ProjectionReference::look_up(const Tensor& table, const Matrix& tokens) {
  ExpectedRows rows;
  for (const float token : tokens.values) {
    const std::vector<float> values = decode_row(table, static_cast<int64_t>(token));
    const std::vector<double> squares = group_squares(values);
    auto& row = rows.emplace_back();
    for (size_t i = 0; i < values.size(); ++i) {
      row.push_back({values[i], 1e-3 * std::sqrt(squares[i / kGroup] / kGroup)});
    }
  }
  return rows;
}

ExpectedRows ProjectionReference::add(ExpectedRows rows, const Matrix& addend) {
  for (size_t row = 0; row < rows.size(); ++row) {
    for (int i = 0; i < addend.width; ++i) {
      Expected& sum = rows[row][i];
      if (sum.slack < 0) continue;
      sum.value += addend.row(static_cast<int>(row) % addend.rows())[i];
      sum.slack += kFp32Rounding * std::abs(sum.value);
    }
  }
  return rows;
}

::testing::AssertionResult matches(const Matrix& got, const ExpectedRows& expected) {
  if (got.values.size() != expected.size() * expected[0].size()) {
    return ::testing::AssertionFailure() << "got " << got.values.size() << " values";
  }
  double squares = 0;
  int checked = 0;
  for (int row = 0; row < got.rows(); ++row) {
    for (int i = 0; i < got.width; ++i) {
      const auto [value, slack] = expected[row][i];
      if (slack < 0) continue;
      const double error = std::abs(got.row(row)[i] - value);
      if (!(error <= 6 * slack)) {
        return ::testing::AssertionFailure()
               << "row " << row << " of " << got.rows() << ", column " << i << " of " << got.width
               << ": got " << got.row(row)[i] << ", expected " << value << " +- " << slack;
      }
      if (error > 0) squares += (error / slack) * (error / slack);
      ++checked;
    }
  }
  if (squares < checked) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure()
         << "the typical error is " << std::sqrt(squares / checked) << " times the slack";
}

}  // namespace lockstep::testing
