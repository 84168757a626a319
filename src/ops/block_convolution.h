// DFlash2's dynamic convolution, on both sides of a sublayer. With T taps and G groups of channels,
// for row i of a lane, side s and channel c of group g:
//
//   Conv_s(u)[i][c] = sum over t <= min(T - 1, i) of
//                     (base[s][t][c] + coefficients[i][(s T + t) G + g]) u[i - t][c]
//
// Nothing crosses from one lane or step to another.
#pragma once

#include <vector>

#include "ops/activations.h"
#include "ops/op.h"
#include "ops/step.h"

namespace lockstep {

struct BlockConvolutionShape {
  static constexpr int kMaxTaps = 8;

  int width = 0;
  int taps = 0;
  int group_size = 0;  // divides the width

  constexpr int groups() const { return width / group_size; }
  constexpr int coefficients() const { return 2 * taps * groups(); }
};

struct BlockConvolutionSpec {
  BlockConvolutionShape shape;
  std::vector<float> base;  // [side][tap][channel]
  Norm norm;                // of the next sublayer
};

class BlockConvolution : public Op {
 public:
  // out = Conv_0(x)
  virtual void before(const Step& step, const Operand& x, const Rows& coefficients,
                      Operand& out) = 0;
  // residual += Conv_1(u);  normed = Norm(residual)
  virtual void after(const Step& step, const Rows& u, const Rows& coefficients, Rows& residual,
                     Operand& normed) = 0;
};

}  // namespace lockstep
