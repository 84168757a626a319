// Turns requests for tokens into steps. One thread owns an Engine.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "engine/memory_plan.h"
#include "engine/options.h"
#include "engine/request.h"
#include "engine/stats.h"
#include "formats/checkpoint.h"
#include "models/drafter.h"
#include "models/model.h"
#include "ops/backend.h"

namespace lockstep {

struct Sequence;

class Engine {
 public:
  using RequestId = uint64_t;

  // Plans memory, failing if the model cannot fit, and loads it. The device must outlive this.
  Engine(Device& device, const Checkpoint& checkpoint, const EngineOptions& options);
  ~Engine();

  // Queues a request, or fails as check_request() does.
  RequestId submit(Request request, std::shared_ptr<Listener> listener);
  // Queues what make_sequence() has made for limits(), perhaps on another thread. The caller
  // chooses the id, which several sequences may share, so it must not use submit() too.
  void enqueue(RequestId id, Sequence sequence);
  // Does nothing if the request has finished.
  void cancel(RequestId id);
  void cancel_all();
  // Ends every open request with Finish::kFailed. It does not use the device. No step may follow.
  void fail_all(std::string_view cause);

  // Changes these three of DraftOptions without a new load. Fails unless the engine is idle,
  // drafts, and was planned for as many rows.
  void reshape_drafts(int width, int branches, bool lookup);

  // No request is open.
  bool idle() const;
  // The cache has work for step() to do while the engine is idle. It may be left undone.
  bool has_chores() const;
  // Hands the disk tier all that waits for it. The destructor waits for the writing.
  void flush_cache();
  // Admits what fits and runs one step. If it throws, the device has failed: no step may follow.
  void step();

  EngineStats stats() const;
  RequestLimits limits() const;
  const MemoryPlan& plan() const;
  const Model& model() const;
  // What DraftOptions::kind came to: never kAuto.
  DrafterKind drafter_kind() const;
  // Null unless the drafter has weights.
  const Drafter* drafter() const;
  const Backend& backend() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace lockstep
