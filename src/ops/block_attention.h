// The attention of a block drafter, for all its layers. Each slot keeps a ring of the latest keys
// and values of its context, in FP16. A block's own are never kept.
//
// Norms, rotation, the scale of the scores and the sharing of KV heads are those of attention.h.
// A row at position p sees its lane's context, which ends before the lane's first row, and its
// lane's rows: those at positions s with |p - s| < window, and in a causal layer s <= p.
// Queries, keys, values and probabilities may be rounded to FP16's precision. What a ring holds of
// another sequence, NaN included, has no effect.
#pragma once

#include <cstddef>
#include <vector>

#include "ops/activations.h"
#include "ops/op.h"
#include "ops/step.h"
#include "ops/store.h"

namespace lockstep {

struct BlockAttentionShape {
  int query_heads = 0;
  int kv_heads = 0;
  int head_size = 0;  // a multiple of 32, at most 256

  constexpr int context_width() const { return 2 * kv_heads * head_size; }
  constexpr int output_width() const { return query_heads * head_size; }
  constexpr int input_width() const { return output_width() + context_width(); }

  // The most that one layer keeps for a slot.
  constexpr size_t slot_bytes(int window) const {
    return size_t{2} * context_width() * (round_up(window, kPageTokens) + kPageTokens);
  }
};

struct BlockAttentionSpec {
  struct Layer {
    Norm query_norm;
    Norm key_norm;
    int window = 0;
    bool causal = false;
  };

  BlockAttentionShape shape;
  std::vector<Layer> layers;
  std::vector<float> frequencies;  // head_size / 2 of them
};

class BlockAttention : public Op, public SlotState {
 public:
  // Adds the step's rows to their lanes' context. A row of `in` is  k || v  of each layer in turn.
  // A lane may be longer than a window.
  virtual void store(const Step& step, const Rows& in) = 0;

  // A row of `in` is  q || k || v.  The lanes have equal rows, at most kMaxTreeRows.
  virtual void run(const Step& step, int layer, const Rows& in, Operand& out) = 0;
};

}  // namespace lockstep
