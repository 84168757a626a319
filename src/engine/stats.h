#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "engine/request.h"

namespace lockstep {

// The parts of a step, as the device timed them. All zero unless the engine drafts.
struct PhaseSeconds {
  double verify = 0;  // the target's pass, sampling and acceptance
  double commit = 0;  // the accepted rows enter the drafter's context
  double draft = 0;   // the drafter's pass and the selector
};

// The arrays go by CacheTier. A hit belongs to the slowest tier that served it.
struct CacheStats {
  std::array<size_t, kCacheTiers> bytes{};  // held now, apart from pages that lanes use
  std::array<uint64_t, kCacheTiers> hits{};
  std::array<uint64_t, kCacheTiers> reused_tokens{};
  uint64_t misses = 0;
  uint64_t evicted_tokens = 0;  // as in CacheReport
  uint64_t reread_tokens = 0;   // read while idle, so that replies are cached
};

// What an engine is doing. The totals count from the start.
struct EngineStats {
  int queued = 0;   // sequences without a lane
  int running = 0;  // sequences with one
  int stalled = 0;  // of those, the ones that wait for pages
  int pages_used = 0;
  int pages_swapped = 0;  // that lie in host memory
  uint64_t total_steps = 0;
  uint64_t total_prompt_tokens = 0;  // that were read for requests
  uint64_t total_generated_tokens = 0;
  uint64_t total_pages_swapped_out = 0;
  uint64_t total_drafted_tokens = 0;   // that were verified
  uint64_t total_accepted_tokens = 0;  // of those
  PhaseSeconds last_step;
  CacheStats cache;
};

}  // namespace lockstep
