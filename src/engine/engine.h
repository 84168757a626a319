// Turns requests for tokens into steps. One thread owns an Engine.
#pragma once

#include <cstdint>
#include <memory>

#include "engine/memory_plan.h"
#include "engine/options.h"
#include "engine/request.h"
#include "formats/checkpoint.h"
#include "models/model.h"
#include "ops/backend.h"

namespace lockstep {

class Engine {
 public:
  using RequestId = uint64_t;

  // Plans memory, failing if the model cannot fit, and loads it. The device must outlive this.
  Engine(Device& device, const Checkpoint& checkpoint, const EngineOptions& options);
  ~Engine();

  // Queues a request, or fails as check_request() does.
  RequestId submit(Request request, std::shared_ptr<Listener> listener);
  // Does nothing if the request has finished.
  void cancel(RequestId id);

  bool idle() const;
  // Admits what fits and runs one step. If it throws, the engine can only be destroyed.
  void step();

  RequestLimits limits() const;
  const MemoryPlan& plan() const;
  const Model& model() const;
  const Backend& backend() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace lockstep
