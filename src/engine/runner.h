// The thread that owns an Engine, and the bounded queue through which other threads reach it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/error.h"
#include "engine/engine.h"

namespace lockstep {

// The queue is full, or the runner takes no more work.
class Overloaded : public Error {
 public:
  using Error::Error;
};

struct Submission {
  Request request;
  std::shared_ptr<Listener> listener;  // called on the engine's thread
};

// Any thread may call any of these.
class Runner {
 public:
  using Ticket = uint64_t;

  struct Options {
    int queue = 0;  // the sequences that may wait behind the lanes
    // A step failed. Called once, on the engine's thread, after every open request has finished
    // with Finish::kFailed. Later submissions are refused.
    std::function<void(const std::string& cause)> on_fault;
  };

  // Only this object may step the engine from here on. The engine must outlive it.
  Runner(Engine& engine, Options options);
  // Cancels what is still open, and flushes the cache.
  ~Runner();

  // Queues all of them or none. Fails as check_request() does, also if they are more than
  // the lanes and the queue hold together, or with Overloaded.
  Ticket submit(std::vector<Submission> submissions);
  // Takes effect before the next step. Does nothing for what has finished.
  void cancel(Ticket ticket);

  // As of the last step, except that what has been submitted since counts as queued, and what
  // has finished since is neither queued nor running.
  EngineStats stats() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace lockstep
