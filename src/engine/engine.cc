#include "engine/engine.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "base/log.h"
#include "engine/pool.h"
#include "engine/scheduler.h"
#include "engine/sequence.h"

namespace lockstep {
namespace {

// Both are ways to ask for the likeliest token. As they stand, the first would overflow the logits
// and the second keep no token.
bool means_greedy(const Sampling& sampling) {
  return sampling.temperature < 1e-20F || sampling.top_p == 0;
}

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
        pages(plan.capacity.pages) {
    running.reserve(plan.capacity.slots);
  }

  Sequence& in_slot(int slot) { return *std::ranges::find(running, slot, &Sequence::slot); }

  void admit() {
    while (!waiting.empty() && !slots.empty()) {
      Sequence& sequence = running.emplace_back(std::move(waiting.front()));
      waiting.pop_front();
      sequence.slot = slots.take();
      sampler->start(sequence.slot, sequence.request.sampling, sequence.request.prompt, {});
    }
  }

  void deliver(const Step& step) {
    for (const Lane& lane : step.lanes) advance(in_slot(lane.slot), lane.rows);
    const std::span<const Draw> draws = sampler->draws();
    for (size_t i = 0; i < step.outputs.size(); ++i) {
      if (!std::isfinite(draws[i].logprob)) {
        fail("the model's output is not a finite number: its weights are probably corrupt");
      }
      Sequence& sequence = in_slot(step.outputs[i].slot);
      if (step.outputs[i].token == Output::kDraw) {
        sequence.finish = reply(sequence, draws[i], limits.context);
      } else {
        sequence.listener->on_prompt_token(draws[i]);
      }
    }
  }

  void retire_finished() {
    for (const Sequence& sequence : running) {
      if (!sequence.finish) continue;
      slots.give_back(sequence.slot);
      for (const int32_t page : sequence.pages) pages.give_back(page);
      sequence.listener->on_finish(*sequence.finish, sequence.rounds);
    }
    std::erase_if(running, [](const Sequence& sequence) { return sequence.finish.has_value(); });
  }

  MemoryPlan plan;
  std::unique_ptr<Backend> backend;
  Model model;
  RequestLimits limits;
  std::unique_ptr<Sampler> sampler;
  std::unique_ptr<Program> program;

  Scheduler scheduler;
  Pool slots;
  Pool pages;  // enough for every slot's whole context
  std::deque<Sequence> waiting;
  std::vector<Sequence> running;  // in the order of their admission
  RequestId last_id = 0;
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
  check_request(request, limits());
  if (means_greedy(request.sampling)) request.sampling.temperature = 0;
  Sequence sequence{++parts_->last_id, std::move(request), std::move(listener)};
  const int longest_reply =
      std::min(sequence.request.max_tokens, limits().context - sequence.prompt_size());
  sequence.pages.reserve(divide_up(sequence.prompt_size() + longest_reply, kPageTokens));
  return parts_->waiting.emplace_back(std::move(sequence)).id;
}

void Engine::cancel(RequestId id) {
  auto& running = parts_->running;
  auto& waiting = parts_->waiting;
  if (const auto found = std::ranges::find(running, id, &Sequence::id); found != running.end()) {
    found->finish = Finish::kCancelled;
    parts_->retire_finished();
  }
  if (const auto found = std::ranges::find(waiting, id, &Sequence::id); found != waiting.end()) {
    const std::shared_ptr<Listener> listener = std::move(found->listener);
    waiting.erase(found);
    listener->on_finish(Finish::kCancelled, 0);
  }
}

bool Engine::idle() const { return parts_->running.empty() && parts_->waiting.empty(); }

void Engine::step() {
  if (idle()) return;
  parts_->admit();
  const Step& step = parts_->scheduler.schedule(parts_->running, parts_->pages);
  parts_->program->run(step);
  parts_->deliver(step);
  parts_->retire_finished();
}

RequestLimits Engine::limits() const { return parts_->limits; }
const MemoryPlan& Engine::plan() const { return parts_->plan; }
const Model& Engine::model() const { return parts_->model; }
const Backend& Engine::backend() const { return *parts_->backend; }

}  // namespace lockstep
