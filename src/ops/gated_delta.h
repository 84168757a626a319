// The Gated DeltaNet core, from the projections of a row to the heads' outputs.
//
// A row of `in` is  m || z || a || b,  with one a and b for each value head. For the row at t:
//
//   q || k || v = silu(sum over j < 4 of conv[c][j] m_(t-3+j)[c])        m = 0 before the sequence
//   q = q / sqrt(sum q^2 + 1e-6) / sqrt(128)    k = k / sqrt(sum k^2 + 1e-6)          for each head
//
// Value head h reads key head key_head_of(h), and keeps a state S [key, value] in FP32:
//
//   S = exp(decay[h] softplus(a + decay_bias[h])) S
//   S = S + k (sigmoid(b) (v - S^T k))^T
//   out_h = Norm(S^T q) * silu(z_h)                                  or sigmoid(z_h), with
//   `sigmoid_gate`
//
// The lane's slot keeps S and the last three m. Other slots are left as they were.
//
// A draft starts from its parent's S and m, and leaves the slot's as they are. Its transition is
// logged, and the next step replays those that were accepted, to the bit.
//
// A prompt may be taken 64 rows at a time, as products of matrices. Their sums and the S that is
// kept stay FP32. Their factors may be rounded to 11 bits: q, k, v, a copy of S, the rows' weights
// on one another, what each row adds to S, and also S^T q. Errors are then relative to the largest
// values among those 64 rows and in the S before them. Over many random rows they come to less than
// 0.15% of the outputs, or 0.5% if the keys are all alike, and later rows inherit them through S.
#pragma once

#include <vector>

#include "ops/activations.h"
#include "ops/op.h"
#include "ops/step.h"
#include "ops/store.h"

namespace lockstep {

struct GatedDeltaShape {
  static constexpr int kHeadSize = 128;
  static constexpr int kConvTaps = 4;

  int key_heads = 0;
  int value_heads = 0;   // a multiple of key_heads
  bool grouped = false;  // a key head's value heads are neighbours, and not key_heads apart
  bool sigmoid_gate = false;

  constexpr int key_head_of(int value_head) const {
    return grouped ? value_head / (value_heads / key_heads) : value_head % key_heads;
  }
  constexpr int conv_channels() const { return (2 * key_heads + value_heads) * kHeadSize; }
  constexpr int output_width() const { return value_heads * kHeadSize; }
  constexpr int input_width() const { return conv_channels() + output_width() + 2 * value_heads; }

  // The most that one layer keeps for a slot. Each value head may hold its own copy of the history
  // of its q, k and v, so that heads never write what another reads.
  constexpr size_t slot_bytes() const {
    return sizeof(float) * value_heads * kHeadSize * (kHeadSize + 3 * (kConvTaps - 1));
  }
  // The most that one layer logs for a slot.
  constexpr size_t log_bytes(int drafts) const {
    return sizeof(float) * drafts * value_heads * (5 * kHeadSize + 4);
  }
};

struct GatedDeltaSpec {
  GatedDeltaShape shape;
  std::vector<float> conv;   // [conv_channels][kConvTaps]
  std::vector<float> decay;  // -exp(A_log), for each value head
  std::vector<float> decay_bias;
  Norm norm;  // of one head, shared by all
};

class GatedDelta : public Op, public SlotState {
 public:
  virtual void run(const Step& step, const Rows& in, Operand& out) = 0;
};

}  // namespace lockstep
