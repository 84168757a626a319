// The requests with which `verify` tries the prefix cache, and the room that they take.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "cli/reports.h"
#include "cli/trials.h"

namespace lockstep::cli {

inline constexpr int kCacheTrialLanes = 2;
inline constexpr int kCacheTrialContext = 6 * kPageTokens;

// From the first prompt of `trials`: a longer one, then its repeat, its edit and its continuation,
// and two that arrive together. `cold`, which has no cache, writes the reply that is continued.
std::vector<Trial> make_cache_trials(std::span<const Trial> trials, Engine& cold);

// Room for all that they leave, in `folder` and in that tier alone. `plan` has any cache.
CacheOptions cache_for_trials(CacheTier tier, const MemoryPlan& plan, const std::string& folder);

CacheHits count_hits(std::span<const Trial> trials, const Outcome& outcome, CacheTier tier);

}  // namespace lockstep::cli
