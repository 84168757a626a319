// A mixture of experts, in the place of a feed-forward network.
//
//   l = router x                       in FP32
//   I = the `used` largest of l        of equal ones, the lower index
//   w = softmax of l over I
//   y = sum over e in I of w_e E_e(x)  +  sigmoid(shared_gate . x) E_shared(x)
//
// where E(x) = down (silu(gate x) * (up x)). Products round as ops/projection.h says, but never to
// 8 bits for DeviceOptions::prefill_activations. A row's terms are added in an order that follows
// from its own l. A row whose l is not finite gives NaN, and leaves the other rows as they are.
#pragma once

#include <compare>
#include <cstddef>
#include <vector>

#include "formats/tensor.h"
#include "ops/activations.h"
#include "ops/op.h"
#include "ops/step.h"

namespace lockstep {

struct ExpertsShape {
  static constexpr int kMaxCount = 1024;
  static constexpr int kMaxUsed = 16;

  int count = 0;
  int used = 0;    // by a row
  int hidden = 0;  // the rows of an expert's gate
  int shared_hidden = 0;

  // The scratch that all layers share, counted as values of activations in a row of `width`.
  constexpr size_t values_per_row(int width) const {
    if (count == 0) return 0;
    return count + size_t(used) * (hidden + width) + shared_hidden + width;
  }

  friend auto operator<=>(const ExpertsShape&, const ExpertsShape&) = default;
};

// The matrices of some experts, one expert's rows after another's. No type is rotated.
struct ExpertWeights {
  Tensor gate;
  Tensor up;
  Tensor down;
};

struct ExpertsSpec {
  ExpertsShape shape;
  std::vector<float> router;       // [count][width]
  std::vector<float> shared_gate;  // [width]
  ExpertWeights routed;
  ExpertWeights shared;
  Norm norm;  // for add()

  int width() const { return static_cast<int>(shared_gate.size()); }
};

// Fails unless the shape is within its limits, and the weights have that shape.
void check_experts(const ExpertsSpec& spec);

// The shape in which a back end may keep `down`, and so the one to give Device::weight_bytes().
// Rows that end halfway through a block of 256 columns lie side by side in pairs, to need no
// padding.
constexpr TensorInfo paired_rows(const TensorInfo& down, int width) {
  if (down.columns % 256 != 128 || width % 256 != 0) return down;
  return {down.type, down.rows / 2, 2 * down.columns};
}

class Experts : public Op {
 public:
  // out = y
  virtual void run(const Step& step, const Operand& x, Rows& out) = 0;
  // residual += y;  normed = Norm(residual).  `x` may be `normed`.
  virtual void add(const Step& step, const Operand& x, Rows& residual, Operand& normed) = 0;
};

}  // namespace lockstep
