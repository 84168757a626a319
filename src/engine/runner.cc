#include "engine/runner.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <iterator>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "engine/sequence.h"

namespace lockstep {
namespace {

// Gives up its place before its listener hears the end, so that whoever answers the end of one
// request with the next finds room for it.
class CountedListener final : public Listener {
 public:
  CountedListener(std::shared_ptr<Listener> inner, std::atomic<size_t>& open)
      : inner_(std::move(inner)), open_(open) {}

  void on_start(const CacheReport& cache) override { inner_->on_start(cache); }
  void on_prompt_progress(int tokens_read) override { inner_->on_prompt_progress(tokens_read); }
  void on_prompt_token(const Draw& scored) override { inner_->on_prompt_token(scored); }
  void on_round(int drafted, int accepted) override { inner_->on_round(drafted, accepted); }
  bool on_token(const Draw& draw) override { return inner_->on_token(draw); }
  void on_failure(std::string_view cause) override { inner_->on_failure(cause); }
  void on_finish(Finish reason, int rounds) override {
    --open_;
    inner_->on_finish(reason, rounds);
  }

 private:
  std::shared_ptr<Listener> inner_;
  std::atomic<size_t>& open_;
};

// What other threads have asked for since the last step.
struct Mail {
  std::vector<Sequence> arrivals;  // each with its ticket as its id
  std::vector<Runner::Ticket> cancellations;

  bool empty() const { return arrivals.empty() && cancellations.empty(); }
};

}  // namespace

struct Runner::Parts {
  Parts(Engine& owned, Options given)
      : engine(owned),
        options(std::move(given)),
        limits(engine.limits()),
        lookup(engine.plan().draft.lookup),
        most_open(static_cast<size_t>(engine.plan().capacity.slots) + options.queue),
        thread([this] { run(); }) {}

  void run() {
    try {
      while (exchange_mail()) engine.step();
      engine.cancel_all();
      engine.flush_cache();
    } catch (const std::exception& error) {
      close(fmt::format("the engine has stopped: {}", error.what()));
      exchange_mail();
      engine.fail_all(error.what());
      exchange_mail();
      if (options.on_fault) options.on_fault(error.what());
    }
  }

  // Publishes the statistics, waits for work, and hands the engine its mail. False once closed.
  bool exchange_mail() {
    std::unique_lock lock(mutex);
    stats = engine.stats();
    stats.queued += static_cast<int>(inbox.arrivals.size());
    wake.wait(lock,
              [&] { return refusal || !inbox.empty() || !engine.idle() || engine.has_chores(); });
    std::swap(inbox, in_hand);
    const bool closed = refusal.has_value();
    lock.unlock();

    for (Sequence& sequence : in_hand.arrivals) {
      const Ticket ticket = sequence.id;
      engine.enqueue(ticket, std::move(sequence));
    }
    in_hand.arrivals.clear();
    for (const Ticket ticket : in_hand.cancellations) engine.cancel(ticket);
    in_hand.cancellations.clear();
    return !closed;
  }

  void close(std::string reason) {
    const std::lock_guard lock(mutex);
    refusal = std::move(reason);
    wake.notify_one();
  }

  Engine& engine;
  const Options options;
  const RequestLimits limits;
  const bool lookup;
  const size_t most_open;
  std::atomic<size_t> open = 0;  // sequences; it rises only under the mutex
  Mail in_hand;                  // of the engine's thread

  std::mutex mutex;  // guards what follows, and is never held while the engine works
  std::condition_variable wake;
  Mail inbox;
  Ticket last_ticket = 0;
  EngineStats stats;
  std::optional<std::string> refusal;  // why no more work is taken

  std::thread thread;
};

Runner::Runner(Engine& engine, Options options)
    : parts_(std::make_unique<Parts>(engine, std::move(options))) {}

Runner::~Runner() {
  parts_->close("the server is shutting down");
  parts_->thread.join();
}

Runner::Ticket Runner::submit(std::vector<Submission> submissions) {
  Parts& parts = *parts_;
  const size_t count = submissions.size();
  if (count > parts.most_open) {
    fail("the request asks for {} replies, but the lanes and the queue hold {} together", count,
         parts.most_open);
  }
  std::vector<Sequence> sequences;
  sequences.reserve(count);
  for (Submission& each : submissions) {
    auto listener = std::make_shared<CountedListener>(std::move(each.listener), parts.open);
    sequences.push_back(
        make_sequence(std::move(each.request), std::move(listener), parts.limits, parts.lookup));
  }

  const std::lock_guard lock(parts.mutex);
  if (parts.refusal) throw Overloaded(*parts.refusal);
  if (parts.open + count > parts.most_open) {
    throw Overloaded("every lane is busy and the queue is full; try again later");
  }
  const Ticket ticket = ++parts.last_ticket;
  for (Sequence& sequence : sequences) sequence.id = ticket;
  parts.inbox.arrivals.insert(parts.inbox.arrivals.end(), std::move_iterator(sequences.begin()),
                              std::move_iterator(sequences.end()));
  parts.open += count;
  parts.stats.queued += static_cast<int>(count);
  parts.wake.notify_one();
  return ticket;
}

void Runner::cancel(Ticket ticket) {
  const std::lock_guard lock(parts_->mutex);
  if (parts_->refusal) return;
  parts_->inbox.cancellations.push_back(ticket);
  parts_->wake.notify_one();
}

EngineStats Runner::stats() const {
  const std::lock_guard lock(parts_->mutex);
  EngineStats stats = parts_->stats;
  const int open = static_cast<int>(parts_->open);
  stats.running = std::min(stats.running, open);
  stats.queued = std::min(stats.queued, open - stats.running);
  return stats;
}

}  // namespace lockstep
