// The vector code, compiled once for each instruction set. A kernel runs on one thread; the ops cut
// a step into tasks. No kernel's result for a row depends on the rows that come with it.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "backends/cpu/activations.h"
#include "backends/cpu/matrix.h"
#include "ops/attention.h"
#include "ops/gated_delta.h"

namespace lockstep::cpu {

// Rows of a step that lie in one band.
struct RowRange {
  int first = 0;
  int count = 0;
};

// For each row of a range, its products with the rows of a strip.
struct alignas(64) StripSums {
  float rows[kBand][kStrip];
};

struct AttentionLayer {
  AttentionSpec spec;
  std::shared_ptr<std::byte[]> pages;
  std::shared_ptr<std::byte[]> logs;  // a page for each slot, whose token i is its lane's row i
};

// A layer of a block drafter. Position p of a slot lies at p % tokens() in the slot's ring.
struct RingLayer {
  AttentionSpec spec;
  int window = 0;
  bool causal = false;
  std::shared_ptr<std::byte[]> rings;

  int tokens() const { return round_up(window, kPageTokens) + kPageTokens; }
};

// Queries that read one KV head of one lane. They are numbered row by row, then head by head.
struct QueryBlock {
  static constexpr int kMaxCount = 48;

  const Lane* lane = nullptr;
  int kv_head = 0;
  int first = 0;
  int count = 0;
};

// What a slot keeps for a value head.
struct DeltaState {
  static constexpr int kSize = GatedDeltaShape::kHeadSize;

  using Inputs = std::array<std::array<float, kSize>, 3>;  // of the convolution, for q, k and v
  using History = std::array<Inputs, GatedDeltaShape::kConvTaps - 1>;  // oldest first

  float matrix[kSize * kSize];
  History history;
};

// What a row does to a DeltaState: the matrix becomes decay S + k change^T.
struct DeltaTransition {
  float k[DeltaState::kSize];
  float change[DeltaState::kSize];
  DeltaState::Inputs inputs;
  float decay;
};

struct Kernels {
  std::string_view route;

  void (*multiply)(const Matrix& weights, int strip, const HostOperand& x, RowRange rows,
                   StripSums& sums);
  void (*add)(const float* a, const float* b, int count, float* out);
  // Group `strip` of out = silu(gate) * up
  void (*gate)(const StripSums& gate, const StripSums& up, int strip, RowRange rows,
               HostOperand& out);
  // Zeros must fill the gain to a whole group.
  void (*normalize)(const HostRows& in, int row, const Norm& norm, HostOperand& out);
  void (*apply_norm)(const float* in, int width, const Norm& norm, float* out);
  // sums += weight x sigmoid(gates), for whole groups
  void (*add_gated)(const float* x, const float* gates, int count, float weight, float* sums);
  void (*quantize)(HostOperand& x, int row, int first_group, int groups);
  // The 256 columns from `first` on of R (x / t), for a row of `out`. An empty t is all ones. It
  // writes the 8-bit groups alone, since no rotated type is plain.
  void (*rotate)(const float* x, std::span<const float> t, int first, HostOperand& out, int row);

  // Moves the accepted drafts that lay off the trunk from the slot's log to the pages.
  void (*cache_accepted)(const AttentionLayer& layer, const Lane& lane);
  // Caches or logs a row's keys and values. In any `out` it leaves queries for attend() to replace.
  void (*cache_row)(const AttentionLayer& layer, const Lane& lane, int row, const HostRows& in,
                    HostOperand* out);
  void (*attend)(const AttentionLayer& layer, const QueryBlock& block, const HostRows& in,
                 HostOperand& out);

  // `keys` is a row's  k || v.
  void (*store_context)(const RingLayer& layer, int slot, int position, const float* keys);
  void (*attend_block)(const RingLayer& layer, const QueryBlock& block, const HostRows& in,
                       HostOperand& out);

  // Here `spec.conv` is [kConvTaps][conv_channels]. The log has a place for each draft.
  void (*gated_delta)(const GatedDeltaSpec& spec, const Lane& lane, int head, DeltaState& state,
                      DeltaTransition* log, const HostRows& in, HostOperand& out);

  // Fills `z`, which is whole groups, with the logits; NaN and the remainder become -infinity.
  void (*copy_logits)(const float* logits, int count, std::span<float> z);
  void (*divide)(std::span<float> z, float divisor);
  // The first of the largest.
  int (*argmax)(std::span<const float> z);
  // The sum of exp(z - shift).
  double (*sum_exp)(std::span<const float> z, float shift);

  // Reads whole groups, as fast as memory gives them.
  float (*sum)(std::span<const float> values);
};

struct Route {
  const Kernels* kernels = nullptr;
  std::string_view summary;
  bool supported = false;  // by this processor
};

// The tuned routes of this architecture, fastest first.
std::vector<Route> tuned_routes();
const Kernels& portable_kernels();

}  // namespace lockstep::cpu
