#include "engine/scheduler.h"

#include <algorithm>
#include <utility>

namespace lockstep {

Scheduler::Scheduler(const Capacity& capacity) : capacity_(capacity) {
  step_.tokens.reserve(capacity.rows);
  step_.lanes.reserve(capacity.slots);
  step_.outputs.reserve(capacity.outputs);
  readers_.reserve(capacity.slots);
}

Step& Scheduler::schedule(std::span<const Sequence> running, const Pacer& pacer) {
  step_.tokens.clear();
  step_.lanes.clear();
  step_.outputs.clear();
  step_.lookahead = 0;
  readers_.clear();
  for (const Sequence& sequence : running) {
    if (sequence.stalled) continue;
    if (sequence.reading_prompt()) {
      readers_.push_back(&sequence);
    } else {
      add_reply(sequence);
    }
  }
  add_prompts(step_.lanes.empty() ? Pacer() : pacer);
  return step_;
}

void Scheduler::add_reply(const Sequence& sequence) {
  const DraftTree& drafts = sequence.drafts;
  Lane& lane = add_lane(sequence, std::span(drafts.tokens).first(drafts.rows));
  step_.tokens[lane.first_row] = sequence.reply.back();
  lane.replying = true;
  lane.tree = drafts.shape;
  lane.accepted = sequence.accepted;
  for (int i = 0; i < lane.rows; ++i) {
    step_.outputs.push_back(
        {.row = lane.first_row + i, .slot = lane.slot, .position = lane.position_of(i) + 1});
  }
}

void Scheduler::add_prompts(const Pacer& pacer) {
  const bool oldest_first = std::exchange(oldest_passed_over_, false);
  if (readers_.empty()) return;
  const Sequence* oldest = readers_.front();
  std::ranges::sort(readers_.begin() + (oldest_first ? 1 : 0), readers_.end(), {},
                    [](const Sequence* each) { return std::pair(each->still_to_read(), each); });
  double allowance =
      std::max(pacer.allowance(), pacer.work(readers_.front()->position, kPageTokens));
  for (const Sequence* sequence : readers_) {
    const int most =
        pacer.rows_within(allowance, sequence->position, capacity_.rows - step_.rows());
    if (const int rows = chunk_rows(*sequence, most); rows > 0) {
      allowance -= pacer.work(sequence->position, rows);
      add_chunk(*sequence, rows);
    } else if (sequence == oldest) {
      oldest_passed_over_ = true;
    }
  }
}

int Scheduler::chunk_rows(const Sequence& sequence, int most) const {
  const int free_outputs = capacity_.outputs - static_cast<int>(step_.outputs.size());
  if (free_outputs == 0) return 0;
  const int room = sequence.request.score_prompt ? std::min(most, free_outputs) : most;
  const int wanted = std::min(sequence.unread(), sequence.pause_at - sequence.position);
  return wanted <= room ? wanted : room / kPageTokens * kPageTokens;
}

Lane& Scheduler::add_lane(const Sequence& sequence, std::span<const Token> tokens) {
  const int rows = static_cast<int>(tokens.size());
  const size_t needed = divide_up(sequence.position + rows, kPageTokens);
  step_.lanes.push_back({.slot = sequence.slot,
                         .position = sequence.position,
                         .first_row = step_.rows(),
                         .rows = rows,
                         .pages = std::span(sequence.pages).first(needed)});
  step_.tokens.insert(step_.tokens.end(), tokens.begin(), tokens.end());
  return step_.lanes.back();
}

void Scheduler::add_chunk(const Sequence& sequence, int rows) {
  const Request& request = sequence.request;
  Lane& lane = add_lane(sequence, std::span(request.prompt).subspan(sequence.position, rows));
  if (rows < sequence.unread()) lane.next = request.prompt[sequence.position + rows];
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
