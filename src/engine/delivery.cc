#include "engine/delivery.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/log.h"

namespace lockstep {
namespace {

// Hands a sequence its next token, and says whether that ends it.
std::optional<Finish> reply(Sequence& sequence, const Draw& draw, int context) {
  sequence.reply.push_back(draw.token);
  const bool wanted = sequence.listener->on_token(draw);
  if (std::ranges::count(sequence.request.stop_tokens, draw.token) > 0) return Finish::kStopToken;
  if (!wanted) return Finish::kCancelled;
  if (sequence.replied() == sequence.request.max_tokens) return Finish::kLength;
  if (sequence.prompt_size() + sequence.replied() == context) return Finish::kContext;
  return std::nullopt;
}

Draw checked(const Draw& draw) {
  if (!std::isfinite(draw.logprob)) {
    fail("the model's output is not a finite number: its weights are probably corrupt");
  }
  return draw;
}

}  // namespace

void mark_failed(Sequence& sequence, std::string_view cause) {
  sequence.finish = Finish::kFailed;
  sequence.failure = cause;
}

void announce_finish(const Sequence& sequence, Finish reason) {
  const auto tell = [](const auto& call) {
    try {
      call();
    } catch (const std::exception& error) {
      log::error("the end of a request could not be delivered: {}", error.what());
    }
  };
  if (reason == Finish::kFailed) tell([&] { sequence.listener->on_failure(sequence.failure); });
  tell([&] { sequence.listener->on_finish(reason, sequence.rounds); });
}

void Delivery::deliver(const Step& step, std::span<Sequence> running) const {
  ++totals.total_steps;
  int end = 0;
  for (size_t i = 0; i < step.lanes.size(); ++i) {
    const Lane& lane = step.lanes[i];
    const int first = end;
    while (end < std::ssize(step.outputs) && step.outputs[end].slot == lane.slot) ++end;
    Sequence& sequence = *std::ranges::find(running, lane.slot, &Sequence::slot);
    isolate(sequence, [&] {
      if (!lane.replying) return deliver_chunk(sequence, lane.rows, first, end);
      deliver_round(sequence, lane.rows > 1 ? sampler.verdicts()[i].accepted : 0, first);
    });
  }
  if (speculator) speculator->note_step(step, totals.last_step);
}

void Delivery::deliver_chunk(Sequence& sequence, int rows, int first, int end) const {
  if (!sequence.rereading) totals.total_prompt_tokens += rows;
  sequence.position += rows;
  if (cache) cache->note_chunk(sequence, rows);
  sequence.listener->on_prompt_progress(sequence.position);
  const bool replies = !sequence.reading_prompt() && sequence.request.max_tokens > 0;
  for (int output = first; output < end - (replies ? 1 : 0); ++output) {
    sequence.listener->on_prompt_token(checked(sampler.draws()[output]));
  }
  if (replies) {
    deliver_path(sequence, 0, end - 1);
  } else if (!sequence.reading_prompt()) {
    sequence.finish = Finish::kLength;
  }
}

void Delivery::deliver_round(Sequence& sequence, RowSet accepted, int first) const {
  ++sequence.rounds;
  sequence.position += 1 + std::popcount(accepted);
  sequence.accepted = accepted;
  const int drafted = sequence.drafts.drafts();
  const int used = deliver_path(sequence, accepted, first) - 1;
  totals.total_drafted_tokens += drafted;
  totals.total_accepted_tokens += used;
  sequence.listener->on_round(drafted, used);
}

int Delivery::deliver_path(Sequence& sequence, RowSet accepted, int first) const {
  Few<Token, kMaxTreeRows> tokens;
  for (RowSet rows = accepted | 1; rows != 0 && !sequence.finish; rows &= rows - 1) {
    const int output = first + std::countr_zero(rows);
    const Draw draw = checked(sampler.draws()[output]);
    masker.follow(output, draw.token);
    ++totals.total_generated_tokens;
    sequence.finish = reply(sequence, draw, context);
    tokens.push_back(draw.token);
  }
  if (speculator) speculator->note_tokens(sequence, tokens);
  return tokens.size();
}

}  // namespace lockstep
