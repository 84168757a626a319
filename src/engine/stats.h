#pragma once

#include <cstdint>

namespace lockstep {

// What an engine is doing. The totals count from the start.
struct EngineStats {
  int queued = 0;   // sequences without a lane
  int running = 0;  // sequences with one
  int stalled = 0;  // of those, the ones that wait for pages
  int pages_used = 0;
  int pages_swapped = 0;  // that lie in host memory
  uint64_t total_steps = 0;
  uint64_t total_prompt_tokens = 0;
  uint64_t total_generated_tokens = 0;
  uint64_t total_pages_swapped_out = 0;
};

}  // namespace lockstep
