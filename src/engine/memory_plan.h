#pragma once

#include <cstddef>

#include "ops/step.h"

namespace lockstep {

// What the engine takes of the device, decided before anything is loaded.
struct MemoryPlan {
  Capacity capacity;
  size_t weight_bytes = 0;
  size_t state_bytes = 0;  // recurrent, of all slots
  size_t kv_bytes = 0;
  size_t working_bytes = 0;

  size_t total_bytes() const { return weight_bytes + state_bytes + kv_bytes + working_bytes; }
};

}  // namespace lockstep
