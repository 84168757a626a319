#include "engine/engine.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <deque>
#include <exception>

#include "base/log.h"
#include "engine/masker.h"
#include "engine/pager.h"
#include "engine/pool.h"
#include "engine/round.h"
#include "engine/scheduler.h"
#include "engine/sequence.h"
#include "engine/speculation/speculator.h"

namespace lockstep {
namespace {

void mark_failed(Sequence& sequence, std::string_view cause) {
  sequence.finish = Finish::kFailed;
  sequence.failure = cause;
}

// Does work for one sequence, whose failure is then that sequence's alone.
void isolate(Sequence& sequence, const auto& work) {
  if (sequence.finish == Finish::kFailed) return;
  try {
    work();
  } catch (const std::exception& error) {
    mark_failed(sequence, error.what());
  }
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

bool finished(const Sequence& sequence) { return sequence.finish.has_value(); }

// Hands a sequence its next token, and says whether that ends it.
std::optional<Finish> reply(Sequence& sequence, const Draw& draw, int context) {
  sequence.last = draw.token;
  ++sequence.replied;
  const bool wanted = sequence.listener->on_token(draw);
  if (std::ranges::count(sequence.request.stop_tokens, draw.token) > 0) return Finish::kStopToken;
  if (!wanted) return Finish::kCancelled;
  if (sequence.replied == sequence.request.max_tokens) return Finish::kLength;
  if (sequence.prompt_size() + sequence.replied == context) return Finish::kContext;
  return std::nullopt;
}

Draw checked(const Draw& draw) {
  if (!std::isfinite(draw.logprob)) {
    fail("the model's output is not a finite number: its weights are probably corrupt");
  }
  return draw;
}

}  // namespace

struct Engine::Parts {
  Parts(Device& device, const Checkpoint& checkpoint, const EngineOptions& options)
      : plan(plan_memory(device, checkpoint, options)),
        draft_options(options.draft),
        round(device, checkpoint, options, plan),
        limits{.context = plan.capacity.context, .vocabulary = round.vocabulary()},
        pacer(round.model().config(), options.pause_seconds),
        scheduler(plan.capacity),
        masker(plan.capacity),
        slots(plan.capacity.slots),
        pager(plan, round) {
    running.reserve(plan.capacity.slots);
    if (plan.draft.kind != DrafterKind::kOff) {
      speculator.emplace(plan, options.draft, round.drafter());
    }
  }

  Sequence& in_slot(int slot) { return *std::ranges::find(running, slot, &Sequence::slot); }

  void admit() {
    while (!waiting.empty() && !slots.empty() && pager.admit(waiting.front(), running)) {
      Sequence& sequence = running.emplace_back(std::move(waiting.front()));
      waiting.pop_front();
      sequence.slot = slots.take();
      round.sampler().start(sequence.slot, sequence.request.sampling, sequence.request.prompt, {});
      if (speculator) speculator->start(sequence.slot);
    }
  }

  const Step& plan_step() {
    if (speculator) {
      pager.lend(running, speculator->reach());
      speculator->propose(running);
    }
    Step& step = scheduler.schedule(running, pacer);
    if (speculator) speculator->complete(step);
    masker.attach(step, running);
    return step;
  }

  void deliver(const Step& step) {
    ++totals.total_steps;
    int end = 0;
    for (size_t i = 0; i < step.lanes.size(); ++i) {
      const Lane& lane = step.lanes[i];
      const int first = end;
      while (end < std::ssize(step.outputs) && step.outputs[end].slot == lane.slot) ++end;
      Sequence& sequence = in_slot(lane.slot);
      isolate(sequence, [&] {
        if (!lane.replying) return deliver_chunk(sequence, lane.rows, first, end);
        deliver_round(sequence, lane.rows > 1 ? round.sampler().verdicts()[i].accepted : 0, first);
      });
    }
    if (speculator) speculator->note_step(step, totals.last_step);
  }

  // Its outputs are those from `first` to before `end`.
  void deliver_chunk(Sequence& sequence, int rows, int first, int end) {
    totals.total_prompt_tokens += rows;
    sequence.position += rows;
    sequence.listener->on_prompt_progress(sequence.position);
    const bool replies = !sequence.reading_prompt() && sequence.request.max_tokens > 0;
    for (int output = first; output < end - (replies ? 1 : 0); ++output) {
      sequence.listener->on_prompt_token(checked(round.sampler().draws()[output]));
    }
    if (replies) {
      deliver_path(sequence, 0, end - 1);
    } else if (!sequence.reading_prompt()) {
      sequence.finish = Finish::kLength;
    }
  }

  // Each of the lane's rows has an output, from `first` on.
  void deliver_round(Sequence& sequence, RowSet accepted, int first) {
    ++sequence.rounds;
    sequence.position += 1 + std::popcount(accepted);
    sequence.accepted = accepted;
    const int drafted = sequence.drafts.drafts();
    const int used = deliver_path(sequence, accepted, first) - 1;
    totals.total_drafted_tokens += drafted;
    totals.total_accepted_tokens += used;
    sequence.listener->on_round(drafted, used);
  }

  // The draws of the root and of the accepted rows, until the reply ends. Returns their number.
  int deliver_path(Sequence& sequence, RowSet accepted, int first) {
    Few<Token, kMaxTreeRows> tokens;
    for (RowSet rows = accepted | 1; rows != 0 && !sequence.finish; rows &= rows - 1) {
      const int output = first + std::countr_zero(rows);
      const Draw draw = checked(round.sampler().draws()[output]);
      masker.follow(output, draw.token);
      ++totals.total_generated_tokens;
      sequence.finish = reply(sequence, draw, limits.context);
      tokens.push_back(draw.token);
    }
    if (speculator) speculator->note_tokens(sequence, tokens);
    return tokens.size();
  }

  void retire_finished() {
    for (Sequence& sequence : running) {
      if (!sequence.finish) continue;
      slots.give_back(sequence.slot);
      pager.release(sequence);
      announce_finish(sequence, *sequence.finish);
    }
    std::erase_if(running, finished);
  }

  // Shows `mark` every open sequence, and ends those that it gives a finish.
  void end_marked(const auto& mark) {
    std::ranges::for_each(running, mark);
    retire_finished();
    for (Sequence& sequence : waiting) {
      mark(sequence);
      if (sequence.finish) announce_finish(sequence, *sequence.finish);
    }
    std::erase_if(waiting, finished);
  }

  MemoryPlan plan;
  DraftOptions draft_options;
  Round round;
  RequestLimits limits;

  std::optional<Speculator> speculator;
  Pacer pacer;
  Scheduler scheduler;
  Masker masker;
  Pool slots;
  Pager pager;
  std::deque<Sequence> waiting;
  std::vector<Sequence> running;  // in the order of their admission
  RequestId last_id = 0;

  EngineStats totals;  // and the last step
};

Engine::Engine(Device& device, const Checkpoint& checkpoint, const EngineOptions& options)
    : parts_(std::make_unique<Parts>(device, checkpoint, options)) {
  if (options.context == 0 && limits().context < model().config().context) {
    log::info("memory allows a context of {} tokens, of the model's {}", limits().context,
              model().config().context);
  }
}

Engine::~Engine() = default;

Engine::RequestId Engine::submit(Request request, std::shared_ptr<Listener> listener) {
  enqueue(++parts_->last_id,
          make_sequence(std::move(request), std::move(listener), limits(), plan().draft.lookup));
  return parts_->last_id;
}

void Engine::enqueue(RequestId id, Sequence sequence) {
  sequence.id = id;
  parts_->waiting.push_back(std::move(sequence));
}

void Engine::cancel(RequestId id) {
  parts_->end_marked([id](Sequence& sequence) {
    if (sequence.id == id) sequence.finish = Finish::kCancelled;
  });
}

void Engine::cancel_all() {
  parts_->end_marked([](Sequence& sequence) { sequence.finish = Finish::kCancelled; });
}

void Engine::fail_all(std::string_view cause) {
  parts_->end_marked([cause](Sequence& sequence) { mark_failed(sequence, cause); });
}

void Engine::reshape_drafts(int width, int branches, bool lookup) {
  if (!idle() || !parts_->speculator)
    fail("only an idle engine that drafts can reshape its drafts");
  DraftOptions draft = parts_->draft_options;
  draft.width = width;
  draft.branches = branches;
  check_draft_options(draft);
  MemoryPlan& plan = parts_->plan;
  const int rows = width + branches;
  if (rows > plan.draft.drafts + 1 || rows * plan.capacity.slots > plan.draft.reply_rows) {
    fail("this engine was not planned for {} rows in each lane", rows);
  }
  plan.draft.lookup = lookup || plan.draft.kind == DrafterKind::kLookup;
  parts_->speculator.emplace(plan, draft, parts_->round.drafter());
}

bool Engine::idle() const { return parts_->running.empty() && parts_->waiting.empty(); }

void Engine::step() {
  if (idle()) return;
  parts_->pager.provide(parts_->running);
  parts_->admit();
  const Step& step = parts_->plan_step();
  const auto start = std::chrono::steady_clock::now();
  parts_->totals.last_step = parts_->round.run(step);
  parts_->pacer.note_step(
      step, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  parts_->deliver(step);
  parts_->retire_finished();
}

EngineStats Engine::stats() const {
  EngineStats stats = parts_->totals;
  stats.queued = static_cast<int>(parts_->waiting.size());
  stats.running = parts_->slots.lent();
  stats.stalled = static_cast<int>(std::ranges::count(parts_->running, true, &Sequence::stalled));
  stats.pages_used = parts_->pager.pages_used();
  stats.pages_swapped = parts_->pager.pages_swapped();
  stats.total_pages_swapped_out = parts_->pager.total_swapped_out();
  return stats;
}

RequestLimits Engine::limits() const { return parts_->limits; }
const MemoryPlan& Engine::plan() const { return parts_->plan; }
const Model& Engine::model() const { return parts_->round.model(); }
DrafterKind Engine::drafter_kind() const { return parts_->plan.draft.kind; }
const Drafter* Engine::drafter() const { return parts_->round.drafter(); }
const Backend& Engine::backend() const { return parts_->round.backend(); }

}  // namespace lockstep
