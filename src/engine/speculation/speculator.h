// Gives lanes their drafts, and learns from what becomes of them.
#pragma once

#include <span>
#include <vector>

#include "engine/memory_plan.h"
#include "engine/sequence.h"
#include "engine/speculation/forecast.h"
#include "engine/speculation/level_guesser.h"
#include "engine/speculation/policy.h"

namespace lockstep {

// For each step, in this order: propose(), complete(), note_tokens() for each lane that drew, and
// note_step(). The sequences must not move in between.
class Speculator {
 public:
  // `drafter` is null unless it has weights, and must outlive this.
  Speculator(const MemoryPlan& plan, const DraftOptions& options, const Drafter* drafter);

  // The most positions after a sequence's last token that a step needs pages for.
  int reach() const;

  // Gives a slot to a sequence.
  void start(int slot);

  // Sets the drafts of each sequence that replies, within its pages and the rest of its reply.
  void propose(std::span<Sequence> running);
  // Adds the lookahead and any forced draws to a step that starts with those sequences, in order.
  void complete(Step& step);
  // What a step has added to a reply.
  void note_tokens(Sequence& sequence, std::span<const Token> tokens);
  void note_step(const Step& step, const PhaseSeconds& seconds);

 private:
  struct Slot {
    Sequence* sequence = nullptr;  // of this step
    LevelGuesser levels;
    Calibration::Leaning leaning{};
  };

  bool adaptive() const { return options_.width == 0; }
  Forecast forecast_of(const Sequence& sequence);
  int room_of(const Sequence& sequence) const;
  TreeLimits limits_of(const Sequence& sequence) const;
  void look_ahead(Step& step);
  void force_draws(Step& step);
  void score(const Sequence& sequence, std::span<const Token> tokens);

  Capacity capacity_;
  DraftOptions options_;
  const Drafter* drafter_;
  Calibration calibration_;
  Policy policy_;
  std::vector<Slot> slots_;

  std::vector<Sequence*> replying_;
  std::vector<Policy::Offer> offers_;  // of those
  std::vector<int> going_on_;          // the slots that draw, and may need another step
};

}  // namespace lockstep
