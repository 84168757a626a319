#pragma once

#include <cstdint>

namespace lockstep {

// The parts of a step, as the device timed them. All zero unless the engine drafts.
struct PhaseSeconds {
  double verify = 0;  // the target's pass, sampling and acceptance
  double commit = 0;  // the accepted rows enter the drafter's context
  double draft = 0;   // the drafter's pass and the selector
};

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
  uint64_t total_drafted_tokens = 0;   // that were verified
  uint64_t total_accepted_tokens = 0;  // of those
  PhaseSeconds last_step;
};

}  // namespace lockstep
