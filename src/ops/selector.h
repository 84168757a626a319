// From a drafter's logits z to its guesses, one level for each position. For a lane and a level:
//
//   1. The candidates are the kCandidates largest z, largest first. Padding and NaN are left out as
//      by the sampler, and equal values are ordered alike. Each is a valid id, whatever z holds.
//   2. z = cap tanh(scale z / cap), or scale z without a cap.
//   3. After the token p, candidate c scores  s = z[c] + sum over r of A[p][r] e[r] B[c][r],  where
//      e is the output's row of `hidden`. Without codebooks s = z[c].
//   4. The slot's sampling adjusts s as it would a logit, counting no guess as a use. Above
//      temperature 0 it then truncates among the candidates, and adds temperature x the noise that
//      the sampler will use at the output's position.
//   5. The chances are the softmax of s, and zero for what was truncated.
//
// The walk starts at the lane's anchor, and takes the likeliest candidate of each level in turn.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "formats/tensor.h"
#include "ops/activations.h"
#include "ops/op.h"
#include "ops/step.h"

namespace lockstep {

inline constexpr int kCandidates = 16;

struct DraftLevel {
  std::array<Token, kCandidates> tokens{};
  // [p][c]: that candidate c follows candidate p of the level before. At level 0 only row 0 counts.
  std::array<std::array<float, kCandidates>, kCandidates> chances{};
  int chosen = 0;  // by the walk

  friend bool operator==(const DraftLevel&, const DraftLevel&) = default;
};

// A row for each token, in any type. The rank, their width, is at most 1,024.
struct Codebooks {
  Tensor predecessors;  // A
  Tensor successors;    // B
};

struct SelectorSpec {
  float scale = 1;
  float cap = 0;  // zero is none
  std::optional<Codebooks> codebooks;
};

// Row i of `logits` belongs to step.outputs[i].
class Selector : public Op {
 public:
  // Every level, for a step from DraftSteps::block(). `hidden` is null without codebooks.
  virtual void choose_block(const Step& step, const Rows& logits, const Rows* hidden) = 0;
  // One level, for a step from DraftSteps::single(), without codebooks. Its logits follow from the
  // walk, so after any other candidate the chances are zero.
  virtual void choose_level(const Step& step, int level, const Rows& logits) = 0;

  // Of the n-th lane that looked ahead in the step that ran last: Step::lookahead of them count.
  virtual std::span<const DraftLevel, kMaxDrafts> levels(int n) const = 0;
};

}  // namespace lockstep
