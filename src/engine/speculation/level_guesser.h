#pragma once

#include <array>
#include <span>

#include "engine/speculation/guesser.h"
#include "ops/selector.h"

namespace lockstep {

// Keeps a model drafter's levels for a lane until its next round. Its first guesses are the
// selector's walk.
class LevelGuesser final : public Guesser {
 public:
  void assign(std::span<const DraftLevel> levels);
  int depth() const { return depth_; }

  Guesses after(std::span<const Token> path) const override;

 private:
  std::array<DraftLevel, kMaxDrafts> levels_;
  int depth_ = 0;
};

}  // namespace lockstep
