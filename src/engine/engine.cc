#include "engine/engine.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <exception>

#include "base/log.h"
#include "engine/pager.h"
#include "engine/pool.h"
#include "engine/scheduler.h"
#include "engine/sequence.h"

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

void advance(Sequence& sequence, int rows) {
  const bool was_reading_prompt = sequence.reading_prompt();
  sequence.position += rows;
  if (!was_reading_prompt) {
    ++sequence.rounds;
    return;
  }
  sequence.listener->on_prompt_progress(sequence.position);
  if (!sequence.reading_prompt() && sequence.request.max_tokens == 0) {
    sequence.finish = Finish::kLength;
  }
}

}  // namespace

struct Engine::Parts {
  Parts(Device& device, const Checkpoint& checkpoint, const EngineOptions& options)
      : plan(plan_memory(device, checkpoint, options)),
        backend(device.open(plan.capacity)),
        model(*backend, plan.capacity, checkpoint, options.kv),
        limits{.context = plan.capacity.context,
               .vocabulary = options.tokens > 0 ? options.tokens : model.config().vocabulary},
        sampler(backend->make_sampler({model.config().vocabulary, limits.vocabulary})),
        program(backend->make_program([this](const Step& step) {
          model.forward(step);
          sampler->run(step, model.logits());
        })),
        scheduler(plan.capacity),
        slots(plan.capacity.slots),
        pager(plan, model) {
    running.reserve(plan.capacity.slots);
  }

  Sequence& in_slot(int slot) { return *std::ranges::find(running, slot, &Sequence::slot); }

  void admit() {
    while (!waiting.empty() && !slots.empty() && pager.admit(waiting.front(), running)) {
      Sequence& sequence = running.emplace_back(std::move(waiting.front()));
      waiting.pop_front();
      sequence.slot = slots.take();
      sampler->start(sequence.slot, sequence.request.sampling, sequence.request.prompt, {});
    }
  }

  void deliver(const Step& step) {
    ++steps;
    for (const Lane& lane : step.lanes) {
      Sequence& sequence = in_slot(lane.slot);
      if (sequence.reading_prompt()) prompt_tokens += lane.rows;
      isolate(sequence, [&] { advance(sequence, lane.rows); });
    }
    const std::span<const Draw> draws = sampler->draws();
    for (size_t i = 0; i < step.outputs.size(); ++i) {
      Sequence& sequence = in_slot(step.outputs[i].slot);
      isolate(sequence, [&] { deliver(sequence, step.outputs[i], draws[i]); });
    }
  }

  void deliver(Sequence& sequence, const Output& output, const Draw& draw) {
    if (!std::isfinite(draw.logprob)) {
      fail("the model's output is not a finite number: its weights are probably corrupt");
    }
    if (output.token == Output::kDraw) {
      ++generated_tokens;
      sequence.finish = reply(sequence, draw, limits.context);
    } else {
      sequence.listener->on_prompt_token(draw);
    }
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
  std::unique_ptr<Backend> backend;
  Model model;
  RequestLimits limits;
  std::unique_ptr<Sampler> sampler;
  std::unique_ptr<Program> program;

  Scheduler scheduler;
  Pool slots;
  Pager pager;
  std::deque<Sequence> waiting;
  std::vector<Sequence> running;  // in the order of their admission
  RequestId last_id = 0;

  uint64_t steps = 0;
  uint64_t prompt_tokens = 0;
  uint64_t generated_tokens = 0;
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
  enqueue(++parts_->last_id, make_sequence(std::move(request), std::move(listener), limits()));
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

bool Engine::idle() const { return parts_->running.empty() && parts_->waiting.empty(); }

void Engine::step() {
  if (idle()) return;
  parts_->pager.provide(parts_->running);
  parts_->admit();
  const Step& step = parts_->scheduler.schedule(parts_->running);
  parts_->program->run(step);
  parts_->deliver(step);
  parts_->retire_finished();
}

EngineStats Engine::stats() const {
  return {
      .queued = static_cast<int>(parts_->waiting.size()),
      .running = parts_->slots.lent(),
      .stalled = static_cast<int>(std::ranges::count(parts_->running, true, &Sequence::stalled)),
      .pages_used = parts_->pager.pages_used(),
      .pages_swapped = parts_->pager.pages_swapped(),
      .total_steps = parts_->steps,
      .total_prompt_tokens = parts_->prompt_tokens,
      .total_generated_tokens = parts_->generated_tokens,
      .total_pages_swapped_out = parts_->pager.total_swapped_out()};
}

RequestLimits Engine::limits() const { return parts_->limits; }
const MemoryPlan& Engine::plan() const { return parts_->plan; }
const Model& Engine::model() const { return parts_->model; }
const Backend& Engine::backend() const { return *parts_->backend; }

}  // namespace lockstep
