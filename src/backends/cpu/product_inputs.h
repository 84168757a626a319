#pragma once

#include <span>
#include <vector>

#include "backends/cpu/ops.h"

namespace lockstep::cpu {

// What each matrix of an op multiplies: the op's operand x, or R (x / t) if the matrix is rotated.
// Rotated matrices with equal t share their input.
class ProductInputs {
 public:
  ProductInputs(Context& context, std::span<const Tensor> matrices);

  // Makes the inputs from x's first rows. They last until any other op runs.
  void prepare(const HostOperand& x, int rows);

  const HostOperand& of(size_t matrix) const {
    return rotated_[matrix] != nullptr ? *rotated_[matrix] : *x_;
  }

 private:
  struct Rotation {
    std::vector<float> column_scales;
    HostOperand* out;
  };

  Context& context_;
  std::vector<Rotation> rotations_;
  std::vector<const HostOperand*> rotated_;  // for each matrix, or null
  const HostOperand* x_ = nullptr;
};

}  // namespace lockstep::cpu
