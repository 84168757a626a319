// The ops that read weight matrices. Any type may stand anywhere, and any size that the type
// allows. A back end may round a decoded weight to FP16's precision, and before that the scale and
// the minimum of its group, or the step and the offset.
//
// With a rotated type the product is  blocks . R (x / t),  and what is said here of weights and of
// the operand holds for those two factors. So a back end may round x as an operand, and round
// R (x / t) once more. Parts of one op may differ in their rotation and their t. A table that an
// Embedding reads cannot be rotated.
//
// With DeviceOptions::prefill_activations of 8, a back end may round both sides of a prompt row's
// products to 8 bits, but not the head's. A value goes to the nearest multiple of a step, which is
// 1/127 of the largest magnitude in its group of 128 columns of the operand, or in its row of the
// decoded weights. A group's sum is exact. For a rotated type these are the values of R (x / t) and
// of the blocks.
//
// The op that ends a sublayer also applies the next one's norm, so that no norm costs a pass.
#pragma once

#include "ops/activations.h"
#include "ops/op.h"
#include "ops/step.h"

namespace lockstep {

// out = (W_0 x || W_1 x || ...) + bias
class Projection : public Op {
 public:
  virtual void run(const Step& step, const Operand& x, Rows& out) = 0;
};

// out = silu(W_gate x) * (W_up x)
class GatedProjection : public Op {
 public:
  virtual void run(const Step& step, const Operand& x, Operand& out) = 0;
};

// residual += W x;  normed = Norm(residual)
class ResidualProjection : public Op {
 public:
  virtual void run(const Step& step, const Operand& x, Rows& residual, Operand& normed) = 0;
};

// A matrix with a row for each token. A model with tied weights gives one table to both ops below.
class TokenTable {
 public:
  virtual ~TokenTable() = default;
};

// residual = table[token];  normed = Norm(residual)
class Embedding : public Op {
 public:
  virtual void run(const Step& step, Rows& residual, Operand& normed) = 0;
};

// logits[i] = table x[step.outputs[i].row]
class Head : public Op {
 public:
  virtual void run(const Step& step, const Operand& x, Rows& logits) = 0;
};

}  // namespace lockstep
