#pragma once

#include <span>

#include "engine/pool.h"
#include "engine/sequence.h"
#include "ops/step.h"

namespace lockstep {

// Chooses the rows of a step. Every sequence that is replying gets one. Prompts fill the rest,
// earliest first, in chunks that end on the grid of kPageTokens or with the prompt.
class Scheduler {
 public:
  explicit Scheduler(const Capacity& capacity);

  // Gives the sequences the pages that their rows need. The result lasts until the next call, and
  // its outputs are in the order of its lanes.
  const Step& schedule(std::span<Sequence> running, Pool& pages);

 private:
  int chunk_rows(const Sequence& sequence) const;
  void add_lane(Sequence& sequence, std::span<const Token> tokens, Pool& pages);
  void add_outputs(const Sequence& sequence, const Lane& lane);

  Capacity capacity_;
  Step step_;
};

}  // namespace lockstep
