#include "engine/engine.h"

#include <algorithm>
#include <chrono>
#include <deque>
#include <exception>

#include "base/log.h"
#include "engine/cache/prefix_cache.h"
#include "engine/delivery.h"
#include "engine/masker.h"
#include "engine/pager.h"
#include "engine/pool.h"
#include "engine/round.h"
#include "engine/scheduler.h"
#include "engine/sequence.h"
#include "engine/speculation/speculator.h"

namespace lockstep {
namespace {

bool finished(const Sequence& sequence) { return sequence.finish.has_value(); }

struct Nobody final : Listener {
  bool on_token(const Draw& /*draw*/) override { return true; }
  void on_finish(Finish /*reason*/, int /*rounds*/) override {}
};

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
    if (plan.cache.on) cache.emplace(plan, options.cache, pager.pool(), round);
  }

  bool empty() const { return running.empty() && waiting.empty(); }
  // A reply is read again only while there is no other sequence.
  bool rereading() const {
    return !empty() && (running.empty() ? waiting.front() : running.front()).rereading;
  }

  void do_chores() {
    cache->write_some(empty());
    if (empty()) cache->tidy();
    if (!empty() || !cache->has_rereads()) return;
    waiting.push_back(
        make_sequence(cache->take_reread(), std::make_shared<Nobody>(), limits, false));
    waiting.back().rereading = true;
  }

  void admit() {
    using enum cache::PrefixCache::Readiness;
    loading = false;
    for (auto next = waiting.begin();
         next != waiting.end() && !slots.empty() && pager.has_room(*next, running);) {
      const auto readiness = cache ? cache->prepare(*next, running) : kReady;
      loading = readiness == kLoading;
      if (loading) return;
      if (readiness == kFollowing) {
        ++next;
        continue;
      }
      running.push_back(std::move(*next));
      next = waiting.erase(next);
      start(running.back());
    }
  }

  void start(Sequence& sequence) {
    sequence.slot = slots.take();
    const CacheReport report = cache ? cache->start(sequence) : CacheReport{};
    pager.fill_beside(sequence, static_cast<int>(running.size()) - 1);
    round.sampler().start(sequence.slot, sequence.request.sampling, sequence.request.prompt, {});
    if (speculator) speculator->start(sequence.slot);
    isolate(sequence, [&] { sequence.listener->on_start(report); });
  }

  void step() {
    if (cache) do_chores();
    pager.provide(running);
    admit();
    retire_finished();
    if (running.empty()) return;
    const Step& step = plan_step();
    pager.make_writable(step);
    const auto start = std::chrono::steady_clock::now();
    totals.last_step = round.run(step);
    pacer.note_step(
        step, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    Delivery{round.sampler(), masker, speculator, cache, totals, limits.context}.deliver(step,
                                                                                         running);
    retire_finished();
  }

  const Step& plan_step() {
    if (speculator) {
      pager.lend(running, speculator->reach());
      speculator->propose(running);
    }
    if (cache) cache->aim(running);
    Step& step = scheduler.schedule(running, pacer);
    if (cache) cache->attach(step);
    if (cache && !loading && !std::ranges::all_of(step.lanes, &Lane::replying)) {
      cache->keep_pages_free();
    }
    if (speculator) speculator->complete(step);
    masker.attach(step, running);
    return step;
  }

  void retire_finished() {
    for (Sequence& sequence : running) {
      if (!sequence.finish) continue;
      if (cache) use_cache([&] { cache->finish(sequence, intact(sequence)); });
      slots.give_back(sequence.slot);
      pager.release(sequence);
      announce_finish(sequence, *sequence.finish);
    }
    std::erase_if(running, finished);
    if (cache && !faulted && !loading) use_cache([&] { cache->trim(); });
  }

  bool intact(const Sequence& sequence) const {
    return !faulted && sequence.finish != Finish::kFailed;
  }

  // Ending a request cannot fail. If the device is at fault, the next step will say so.
  static void use_cache(const auto& work) {
    try {
      work();
    } catch (const std::exception& error) {
      log::warning("the cache could not keep a prompt: {}", error.what());
    }
  }

  // Shows `mark` every open sequence, and ends those that it gives a finish.
  void end_marked(const auto& mark) {
    std::ranges::for_each(running, mark);
    std::ranges::for_each(waiting, mark);
    if (std::ranges::all_of(waiting, finished)) loading = false;
    retire_finished();
    for (const Sequence& sequence : waiting) {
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
  std::optional<cache::PrefixCache> cache;
  std::deque<Sequence> waiting;
  std::vector<Sequence> running;  // in the order of their admission
  RequestId last_id = 0;
  bool loading = false;  // a hit is on its way, and its pages would count as idle
  bool faulted = false;  // a step has failed, so the slots hold anything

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
  if (parts_->rereading()) cancel_all();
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
  parts_->faulted = true;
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

bool Engine::idle() const { return parts_->empty() || parts_->rereading(); }

bool Engine::has_chores() const {
  const auto& cache = parts_->cache;
  return cache &&
         (parts_->rereading() || cache->has_rereads() || cache->has_writes() || cache->untidy());
}

void Engine::flush_cache() {
  while (parts_->cache && parts_->cache->has_writes()) parts_->cache->write_some(true);
}

void Engine::step() {
  try {
    parts_->step();
  } catch (...) {
    parts_->faulted = true;
    throw;
  }
}

EngineStats Engine::stats() const {
  EngineStats stats = parts_->totals;
  if (parts_->cache) stats.cache = parts_->cache->stats();
  stats.total_pages_swapped_out = parts_->pager.total_swapped_out();
  if (idle()) return stats;
  stats.queued = static_cast<int>(parts_->waiting.size());
  stats.running = parts_->slots.lent();
  stats.stalled = static_cast<int>(std::ranges::count(parts_->running, true, &Sequence::stalled));
  stats.pages_used = parts_->pager.pages_used();
  stats.pages_swapped = parts_->pager.pages_swapped();
  return stats;
}

RequestLimits Engine::limits() const { return parts_->limits; }
const MemoryPlan& Engine::plan() const { return parts_->plan; }
const Model& Engine::model() const { return parts_->round.model(); }
DrafterKind Engine::drafter_kind() const { return parts_->plan.draft.kind; }
const Drafter* Engine::drafter() const { return parts_->round.drafter(); }
const Backend& Engine::backend() const { return parts_->round.backend(); }

}  // namespace lockstep
