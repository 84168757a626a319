#include "engine/scheduler.h"

#include <algorithm>

namespace lockstep {

Scheduler::Scheduler(const Capacity& capacity) : capacity_(capacity) {
  step_.tokens.reserve(capacity.rows);
  step_.lanes.reserve(capacity.slots);
  step_.outputs.reserve(capacity.outputs);
}

const Step& Scheduler::schedule(std::span<Sequence> running, Pool& pages) {
  step_.tokens.clear();
  step_.lanes.clear();
  step_.outputs.clear();
  for (Sequence& sequence : running) {
    if (!sequence.reading_prompt()) add_lane(sequence, {&sequence.last, 1}, pages);
  }
  for (Sequence& sequence : running) {
    if (!sequence.reading_prompt()) continue;
    const int rows = chunk_rows(sequence);
    if (rows == 0) continue;
    add_lane(sequence, std::span(sequence.request.prompt).subspan(sequence.position, rows), pages);
  }
  return step_;
}

int Scheduler::chunk_rows(const Sequence& sequence) const {
  const int free_outputs = capacity_.outputs - static_cast<int>(step_.outputs.size());
  if (free_outputs == 0) return 0;
  int room = capacity_.rows - step_.rows();
  if (sequence.request.score_prompt) room = std::min(room, free_outputs);
  const int unread = sequence.prompt_size() - sequence.position;
  return unread <= room ? unread : room / kPageTokens * kPageTokens;
}

void Scheduler::add_lane(Sequence& sequence, std::span<const Token> tokens, Pool& pages) {
  const int rows = static_cast<int>(tokens.size());
  const size_t needed = divide_up(sequence.position + rows, kPageTokens);
  while (sequence.pages.size() < needed) sequence.pages.push_back(pages.take());
  step_.lanes.push_back({.slot = sequence.slot,
                         .position = sequence.position,
                         .first_row = step_.rows(),
                         .rows = rows,
                         .pages = sequence.pages});
  step_.tokens.insert(step_.tokens.end(), tokens.begin(), tokens.end());
  add_outputs(sequence, step_.lanes.back());
}

void Scheduler::add_outputs(const Sequence& sequence, const Lane& lane) {
  const Request& request = sequence.request;
  for (int i = 0; i < lane.rows; ++i) {
    const int next = lane.position + i + 1;
    const bool known = next < sequence.prompt_size();
    if (known ? !request.score_prompt : request.max_tokens == 0) continue;
    step_.outputs.push_back({.row = lane.first_row + i,
                             .slot = lane.slot,
                             .position = next,
                             .token = known ? request.prompt[next] : Output::kDraw});
  }
}

}  // namespace lockstep
