// The two ops that add an embedding of a row's last few tokens to the streams. A projection stands
// between them. Each keeps a little for a slot, and treats drafts as ops/step.h says.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "formats/tensor.h"
#include "ops/activations.h"
#include "ops/hyper_connection.h"
#include "ops/op.h"
#include "ops/step.h"
#include "ops/store.h"

namespace lockstep {

struct NgramShape {
  static constexpr int kMaxLength = 4;
  static constexpr int kConvTaps = 4;

  int length = 0;  // of the longest n-gram; the shortest has two tokens
  int heads = 0;   // for each length
  int head_size = 0;

  constexpr int all_heads() const { return (length - 1) * heads; }
  constexpr int width() const { return all_heads() * head_size; }
  // The rows of Z that the convolution reaches back.
  constexpr int history() const { return (kConvTaps - 1) * length; }

  // The most that the two ops keep for a slot, and log for it.
  constexpr size_t slot_bytes(const StreamShape& streams) const {
    if (length == 0) return 0;
    return sizeof(float) * history() * streams.values() + sizeof(Token) * kMaxLength;
  }
  constexpr size_t log_bytes(const StreamShape& streams, int drafts) const {
    return length == 0 ? 0 : sizeof(float) * drafts * streams.values();
  }
};

// With y_0 a row's token, y_i the one i places before it, and 64-bit integers that wrap:
//
//   h_n = xor over i < n of y_i multipliers[i]
//   out = the table's rows  offsets[k] + h_(2 + k / heads) mod sizes[k],  side by side
//
// The remainder is never negative. Before the sequence's start, and before a `separator` among y_1
// and those before it, every token counts as the separator.
struct NgramLookupSpec {
  NgramShape shape;
  Token separator = 0;
  std::vector<int64_t> multipliers;
  std::vector<int64_t> sizes;    // positive
  std::vector<int64_t> offsets;  // every row that they reach is in the table
  // Its rows, in parts of any type that is not rotated. The op keeps them where they are, in host
  // memory, and touches only the rows that it looks up.
  std::vector<Tensor> table;
};

// Runs only for a step that the host gave.
class NgramLookup : public Op, public SlotState {
 public:
  virtual void run(const Step& step, Operand& out) = 0;
};

// A row of `in` is a key for each stream, and then one value v. For the row at t:
//
//   d_s = Norm_key,s(key_s) . Norm_query,s(X_s) / sqrt(width)
//   U_s = sigmoid(sign(d_s) sqrt(max(|d_s|, 1e-6))) v
//   Z_s = Norm_conv,s(U_s)                                           Z = 0 before the sequence
//   X  += U + silu(sum over j < 4 of conv[c][j] Z_(t - (3 - j) length)[c])
struct NgramInjectionSpec {
  NgramShape shape;
  StreamShape streams;
  Norm key_norm, query_norm, conv_norm;
  std::vector<float> conv;  // [streams.values()][kConvTaps]
};

class NgramInjection : public Op, public SlotState {
 public:
  virtual void run(const Step& step, const Rows& in, Rows& streams) = 0;
};

}  // namespace lockstep
