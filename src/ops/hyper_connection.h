// What stands between two sublayers of a model whose residual is several streams.
//
// A row of the streams is  X_0 || X_1 || ...,  each of `width` values, and has a gate j_s for each.
// With n streams, and b the output of the sublayer before:
//
//   write:  X_s += 2 sigmoid(j_s / n) b
//   read:   Y_s = Norm_s(X_s)                      each stream with its own part of the gain
//           m = up silu(down Y / n)
//           x = sum over s of sigmoid(m_s) * Y_s / n          the next sublayer's input
//           j = inject Y                                      the gates of the next write
//
// The norm takes the streams as they are stored, so run() gives the bits of write() and read().
// Products round as ops/projection.h says, and Y may be rounded as an operand wherever it is used.
#pragma once

#include <cstddef>
#include <optional>

#include "formats/tensor.h"
#include "ops/activations.h"
#include "ops/op.h"
#include "ops/step.h"

namespace lockstep {

struct StreamShape {
  static constexpr int kMaxStreams = 8;

  int count = 0;
  int width = 0;  // a multiple of 32
  int rank = 0;   // the rows of `down`

  constexpr int values() const { return count * width; }
  // The scratch that all layers share, counted as values of activations in a row.
  constexpr size_t values_per_row() const { return 2 * (values() + rank) + count; }
};

struct Streams {
  Rows& values;
  Rows& gates;
};

// No type is rotated.
struct HyperConnectionSpec {
  StreamShape shape;
  Norm norm;
  Tensor down;
  Tensor up;
  std::optional<Tensor> inject;  // without it a read leaves the gates as they are
};

class HyperConnection : public Op {
 public:
  // Every stream becomes `first`, and is read.
  virtual void start(const Step& step, const Rows& first, Streams streams, Operand& x) = 0;
  // A write and a read.
  virtual void run(const Step& step, const Rows& branch, Streams streams, Operand& x) = 0;
  virtual void write(const Step& step, const Rows& branch, Streams streams) = 0;
  virtual void read(const Step& step, Streams streams, Operand& x) = 0;
  // The mean of the streams, which is what a drafter sees of them.
  virtual void average(const Step& step, const Rows& values, Rows& mean) = 0;
};

}  // namespace lockstep
