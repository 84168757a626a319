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

  // Makes the rotated inputs of x's first rows. They last until any other op runs.
  void prepare(const HostOperand& x, int rows);

  const HostOperand& of(size_t matrix, const HostOperand& x) const {
    return inputs_[matrix] != nullptr ? *inputs_[matrix] : x;
  }

 private:
  struct Rotation {
    std::vector<float> column_scales;
    HostOperand* out;
  };

  Context& context_;
  std::vector<Rotation> rotations_;
  std::vector<const HostOperand*> inputs_;
};

}  // namespace lockstep::cpu
