#pragma once

#include <cstddef>
#include <string>

#include "engine/options.h"
#include "formats/checkpoint.h"
#include "ops/backend.h"

namespace lockstep {

// The least that plan_memory() would settle for, beside what it may take.
struct MemoryFit {
  int context = 0;  // the one that was asked for, or the shortest default
  size_t needed_bytes = 0;
  size_t available_bytes = 0;
  int longest_context = 0;  // that may be asked for; zero if none fits
  std::string advice;       // empty if the model fits

  bool fits() const { return advice.empty(); }
};

// Reads headers only. Fails as plan_memory() does, but not for lack of memory.
MemoryFit measure_fit(const Device& device, const Checkpoint& checkpoint,
                      const EngineOptions& options);

}  // namespace lockstep
