#pragma once

#include <cstddef>

#include "engine/draft_plan.h"
#include "engine/options.h"
#include "formats/checkpoint.h"
#include "ops/backend.h"

namespace lockstep {

// A device that prefers larger steps gets them only from memory that the KV pool can spare.
inline constexpr int kModestStepRows = 512;

struct CachePlan {
  bool on = false;
  size_t checkpoint_bytes = 0;
  int cells = 0;       // for checkpoints on the device
  int idle_pages = 0;  // the most that the pool keeps beside those in use
  size_t host_bytes = 0;

  size_t bytes() const { return cells * checkpoint_bytes; }
};

// What the engine takes of the device, decided before anything is loaded.
struct MemoryPlan {
  Capacity capacity;
  size_t weight_bytes = 0;
  size_t state_bytes = 0;  // recurrent, of all slots
  size_t kv_bytes = 0;
  size_t working_bytes = 0;
  // In host memory, so no part of the total. Zero where the pool holds every lane's whole context.
  int swap_pages = 0;
  size_t swap_bytes = 0;
  DraftPlan draft;
  CachePlan cache;

  size_t total_bytes() const {
    return weight_bytes + state_bytes + kv_bytes + working_bytes + cache.bytes();
  }
};

// Reads headers only. Fails with the sizes, and what to change, if the options cannot be met.
MemoryPlan plan_memory(const Device& device, const Checkpoint& checkpoint,
                       const EngineOptions& options);

}  // namespace lockstep
