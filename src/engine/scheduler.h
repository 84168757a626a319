#pragma once

#include <span>
#include <vector>

#include "engine/pacer.h"
#include "engine/sequence.h"
#include "ops/step.h"

namespace lockstep {

// Chooses the rows of a step. Every sequence that is replying gets one, and one for each of its
// drafts. Prompts fill the rest, in chunks that end on the grid of kPageTokens or with the prompt.
// The one with the least left to read goes first, so a short prompt does not wait for a long one;
// but the oldest goes first after a step that passed it over, so none starves. Beside a reply,
// prompts get what the pacer allows, and at least a page.
class Scheduler {
 public:
  explicit Scheduler(const Capacity& capacity);

  // `running` is oldest first; those that are stalled are left out. The result lasts until the next
  // call, and its outputs are in the order of its lanes.
  Step& schedule(std::span<const Sequence> running, const Pacer& pacer = {});

 private:
  void add_reply(const Sequence& sequence);
  void add_prompts(const Pacer& pacer);
  int chunk_rows(const Sequence& sequence, int most) const;
  void add_chunk(const Sequence& sequence, int rows);
  Lane& add_lane(const Sequence& sequence, std::span<const Token> tokens);

  Capacity capacity_;
  Step step_;
  std::vector<const Sequence*> readers_;  // of their prompts
  bool oldest_passed_over_ = false;
};

}  // namespace lockstep
