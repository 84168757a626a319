#include "ops/projection_reference.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>

#include "formats/blocks.h"
#include "formats/codec.h"
#include "formats/hadamard.h"
#include "support/values.h"

namespace lockstep::testing {
namespace {

constexpr size_t kGroup = 32;  // values that may share a scale
constexpr double kFp32Rounding = 0x1p-23;
// Of an operand, of its rotation if there is one, and of a weight, together. Each is typically
// 2e-4, and a rotation keeps the length of the operand's errors.
constexpr double kFp16Rounding = 1e-3;
constexpr double kHalfOf8BitStep = 1.0 / 254;  // of a group's largest: 1e-2 of a normal deviation

std::vector<float> decode_row(const Tensor& weights, int64_t row) {
  std::vector<float> values(weights.columns);
  decode(weights.type, weights.row(row), values);
  return values;
}

float to_fp16_precision(float value) {
  int exponent = 0;
  const float fraction = std::frexp(value, &exponent);
  return std::ldexp(f16_to_float(float_to_f16(fraction)), exponent);
}

// A rounded minimum or offset moves all of its group's weights the same way, which no slack for
// independent errors describes. So a route that rounds it is compared on weights that are rounded
// alike.
std::vector<float> decode_with_rounded_minimums(const Tensor& weights, int64_t row) {
  std::vector<float> values = decode_row(weights, row);
  visit_block(weights.type, [&]<class Block>(const Block* type) {
    const auto* blocks = reinterpret_cast<const Block*>(weights.row(row).data());
    for (int column = 0; column < weights.columns; ++column) {
      [[maybe_unused]] const Block& block = blocks[column / Block::kValues];
      [[maybe_unused]] const int i = column % Block::kValues;
      if constexpr (requires { type->dmin; }) {
        const int j = i / Block::kGroup;
        values[column] = to_fp16_precision(f16_to_float(block.d) * block.scale(j)) * block.code(i) -
                         to_fp16_precision(f16_to_float(block.dmin) * block.min(j));
      } else if constexpr (std::is_same_v<Block, BlockMq4>) {  // other types store FP16
        values[column] = to_fp16_precision(block.a) * block.code(i) + to_fp16_precision(block.z);
      }
    }
  });
  return values;
}

std::span<const float> group_at(std::span<const float> values, size_t first) {
  return values.subspan(first, std::min(kGroup, values.size() - first));
}

double dot(std::span<const float> a, std::span<const float> b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0, std::plus{},
                               std::multiplies<double>{});
}

std::vector<double> group_squares(std::span<const float> values) {
  std::vector<double> sums;
  for (size_t first = 0; first < values.size(); first += kGroup) {
    sums.push_back(dot(group_at(values, first), group_at(values, first)));
  }
  return sums;
}

// For each group, the square of what rounding typically does to one of its values, at worst.
std::vector<double> squared_errors(std::span<const float> values, bool to_8_bits) {
  std::vector<double> squares;
  for (size_t first = 0; first < values.size(); first += kGroup) {
    const auto group = group_at(values, first);
    const auto [least, most] = std::ranges::minmax(group);
    const double error = to_8_bits ? kHalfOf8BitStep * std::max(-least, most)
                                   : kFp16Rounding * std::sqrt(dot(group, group) / group.size());
    squares.push_back(error * error);
  }
  return squares;
}

}  // namespace

Matrix input_of_blocks(const Tensor& weights, const Matrix& x) {
  if (!traits(weights.type).rotated) return x;
  const std::vector<float>& t = weights.column_scales;
  Matrix rotated = x;
  for (size_t first = 0; first < x.values.size(); first += hadamard::kSize) {
    std::array<double, hadamard::kSize> span{};
    for (size_t i = 0; i < span.size(); ++i) {
      span[i] = double{x.values[first + i]} / (t.empty() ? 1 : t[(first + i) % x.width]);
    }
    hadamard::rotate<double>(span);
    std::ranges::copy(span, &rotated.values[first]);
  }
  return rotated;
}

Tensor with_usual_scales(Tensor weights) {
  if (weights.type != DType::kMQ4V2) return weights;
  Random random(weights.columns);
  weights.column_scales = random_column_scales(random, static_cast<int>(weights.columns));
  return weights;
}

ProjectionReference::ProjectionReference(const Device& device, bool cuda, int stride)
    : cuda_(cuda),
      tensor_cores_(std::ranges::any_of(
          device.routes(),
          [](const RouteInfo& route) {
            return (route.name == "tensor-gemm" || route.name == "warp-gemm") && route.usable;
          })),
      stride_(stride) {}

void ProjectionReference::append_products(const Tensor& weights, const Matrix& x,
                                          ExpectedRows& rows) const {
  const size_t first = rows[0].size();
  const bool to_8_bits = !cuda_ && traits(weights.type).block_values > 1;
  std::vector<std::vector<double>> x_errors(x.rows());
  for (int row = 0; row < x.rows(); ++row) {
    rows[row].resize(first + weights.rows);
    x_errors[row] = squared_errors(x.row(row), to_8_bits);
  }
  for (int64_t out = weights.rows - 1; out >= 0; out -= stride_) {
    const std::vector<float> w =
        tensor_cores_ ? decode_with_rounded_minimums(weights, out) : decode_row(weights, out);
    const std::vector<double> w_squares = group_squares(w);
    for (int row = 0; row < x.rows(); ++row) {
      // The terms' errors are independent, so their squares add.
      const double variance =
          std::inner_product(w_squares.begin(), w_squares.end(), x_errors[row].begin(), 0.0);
      rows[row][first + out] = {dot(w, x.row(row)), std::sqrt(variance)};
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
      each.slack +=
          kFinestStep + (cuda_ ? kFp16Rounding * std::abs(each.value) : kHalfOf8BitStep * largest);
    }
  }
}

ExpectedRows ProjectionReference::project(std::span<const Tensor> parts, const Matrix& x) const {
  ExpectedRows rows(x.rows());
  for (const Tensor& part : parts) append_products(part, input_of_blocks(part, x), rows);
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
      row.push_back({values[i], kFp16Rounding * std::sqrt(squares[i / kGroup] / kGroup)});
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
