// Causal attention over a paged cache, from the projections of a row to the heads' outputs.
//
// A row of `in` is  q || k || v,  head after head. With `gated`, each query head is followed by its
// gate of the same size. For a row at position p:
//
//   q_a = R_p Norm_q(q_a)    k_b = R_p Norm_k(k_b)         each norm only if it has a gain
//   the cache stores k_b and v_b at p
//   out_a = sum over s <= p of softmax_s(q_a . k_b,s / sqrt(head_size)) v_b,s   [x sigmoid(gate_a)]
//
// where b = a / (query_heads / kv_heads). Every key and value is read as the cache stores it, the
// row's own too. R_p turns each pair (i, i + n), for i below n = frequencies.size(), by the FP32
// product p x frequencies[i], and multiplies it by rotation_gain. Queries and probabilities may be
// rounded to FP16's precision, and so may the keys and values that a prompt's row reads.
// What a page holds beyond a sequence's end, NaN included, has no effect.
//
// Without `causal`, a prompt's row sums over every s up to the last position of its chunk.
//
// With an indexer, a row of `in` goes on with  a_0 || a_1 || ... || c,  and the sum is over only
// some s. Positions come in blocks of kIndexBlock, and n = (p + 1) / kIndexBlock are complete:
//
//   Q_h = R_p Norm_iq(a_h)       B_b = R_(first position of b) Norm_ik(mean of c over block b)
//   score_b = sum over h of max(0, Q_h . B_b)                                         for b < n
//
// The row sees the `blocks` best of those (of equal ones, the earlier), and every position after
// the n blocks. The pages keep c and B too, and they and Q may be rounded to FP16's precision.
//
// A draft meets its ancestors' keys at their positions. Those on the trunk are stored in the lane's
// pages, where they stay if they are accepted. The others are logged for the slot.
#pragma once

#include <vector>

#include "ops/activations.h"
#include "ops/op.h"
#include "ops/step.h"

namespace lockstep {

enum class KvFormat {
  kF16,  // magnitudes past FP16's largest are clamped
  // Groups of kKvGroup values: scale = FP16(largest magnitude / 127), and
  // code = value / scale, rounded to nearest even and clamped to +-127; 0 if the scale is 0.
  kQ8,
  // For heads of 256. Values as in kQ8, and keys in three bits: see ops/rotated_keys.h.
  kK3V8,
};
inline constexpr int kKvGroup = 32;
inline constexpr int kRotatedKeyBytes = 100;

inline constexpr int kIndexBlock = 4;

// All zero for attention that sees every position.
struct IndexerShape {
  static constexpr int kMaxHeads = 8;
  static constexpr int kMaxBlocks = 1024;

  int heads = 0;
  int head_size = 0;  // a multiple of kKvGroup, at most 256, and no less than what R_p turns
  int blocks = 0;

  constexpr int input_width() const { return (heads + 1) * head_size; }
  constexpr size_t page_bytes() const {
    return size_t{2} * (kPageTokens + kPageTokens / kIndexBlock) * head_size;
  }
};

struct AttentionShape {
  int query_heads = 0;
  int kv_heads = 0;
  int head_size = 0;  // a multiple of kKvGroup, at most 256
  bool gated = false;
  KvFormat format = KvFormat::kQ8;
  bool causal = true;
  IndexerShape indexer;  // only of causal attention

  constexpr int query_stride() const { return gated ? 2 * head_size : head_size; }
  constexpr int input_width() const {
    return query_heads * query_stride() + 2 * kv_heads * head_size + indexer.input_width();
  }
  constexpr int output_width() const { return query_heads * head_size; }

  // What a page of one layer's keys and values takes, on every back end.
  constexpr size_t page_bytes() const {
    const int value =
        format == KvFormat::kF16 ? 2 * head_size : head_size / kKvGroup * (kKvGroup + 2);
    const int key = format == KvFormat::kK3V8 ? kRotatedKeyBytes : value;
    return size_t{kPageTokens} * kv_heads * (key + value) + indexer.page_bytes();
  }
  // The most that one layer logs for a slot.
  constexpr size_t log_bytes(int drafts) const { return drafts > 1 ? page_bytes() : 0; }
};

// Fails if the format cannot hold such heads. A back end calls it when it makes the op.
void check_format(const AttentionShape& shape);

struct AttentionSpec {
  AttentionShape shape;
  Norm query_norm;
  Norm key_norm;
  std::vector<float> frequencies;
  float rotation_gain = 1;  // YaRN's
  Norm index_query_norm;
  Norm index_key_norm;
};

class Attention : public Op {
 public:
  virtual void run(const Step& step, const Rows& in, Operand& out) = 0;
  // Only stores the keys and values, of a step without drafts. A position may be stored again.
  virtual void store(const Step& step, const Rows& in) = 0;
};

}  // namespace lockstep
