// The ops that carry a target's hidden states to a drafter.
#pragma once

#include "ops/activations.h"
#include "ops/op.h"
#include "ops/step.h"

namespace lockstep {

// Copies each row's residual into its `place`-th run of as many columns in `features`. The width
// is a multiple of 32.
class Tap : public Op {
 public:
  virtual void run(const Step& step, const Rows& residual, int place, Operand& features) = 0;
};

// For row i of a step from DraftSteps:  out = lead[i] || Norm(x[sources[i]]),  and residual = 0,
// so that a ResidualProjection of `out` starts the drafter's stream. `lead` may be null, and a norm
// without a gain leaves x as it is.
class Gather : public Op {
 public:
  virtual void run(const Step& step, const Operand* lead, const Operand& x, Operand& out,
                   Rows& residual) = 0;
};

}  // namespace lockstep
