// The projections in naive FP64, each value with the error that the stated rounding allows it.
#pragma once

#include <gtest/gtest.h>

#include <span>
#include <vector>

#include "formats/tensor.h"
#include "ops/backend.h"

namespace lockstep::testing {

struct Matrix {
  int width = 0;
  std::vector<float> values;

  int rows() const { return static_cast<int>(values.size()) / width; }
  std::span<float> row(int index) { return std::span(values).subspan(index * width, width); }
  std::span<const float> row(int index) const {
    return std::span(values).subspan(index * width, width);
  }
  Matrix last(int count) const { return {width, {values.end() - count * width, values.end()}}; }
};

// What the blocks of `weights` multiply: x, or R (x / t) for a rotated type.
Matrix input_of_blocks(const Tensor& weights, const Matrix& x);

// So that a loop over the types meets both cases, this gives column scales to MQ4V2 and none to
// MQ4. Tensors of one width get the same, as the parts of a model's projection mostly do.
Tensor with_usual_scales(Tensor weights);

// A value, and the error that is typical at worst. A negative slack leaves the value unchecked.
struct Expected {
  double value = 0;
  double slack = -1;
};
using ExpectedRows = std::vector<std::vector<Expected>>;

// Slack follows the size of each sum's own terms, so that neither an outlier nor a large weight
// row hides an error beside it.
class ProjectionReference {
 public:
  // Checks the products of every `stride`-th weight row. Only the CPU rounds operands to 8 bits.
  ProjectionReference(const Device& device, bool cuda, int stride);

  ExpectedRows project(std::span<const Tensor> parts, const Matrix& x) const;
  ExpectedRows gate(const Tensor& gate, const Tensor& up, const Matrix& x) const;
  ExpectedRows norm(const Norm& norm, const Matrix& x) const;
  static ExpectedRows look_up(const Tensor& table, const Matrix& tokens);
  // `addend` has one row for all, or one for each.
  static ExpectedRows add(ExpectedRows rows, const Matrix& addend);

 private:
  void append_products(const Tensor& weights, const Matrix& x, ExpectedRows& rows) const;
  void round_as_operand(std::span<Expected> row) const;

  bool cuda_;
  bool tensor_cores_;
  int stride_;
};

// Errors are within the slack in the root mean square, and each is within six times its own.
::testing::AssertionResult matches(const Matrix& got, const ExpectedRows& expected);

}  // namespace lockstep::testing
