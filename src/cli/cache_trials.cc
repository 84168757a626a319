#include "cli/cache_trials.h"

#include <algorithm>

namespace lockstep::cli {
namespace {

constexpr int kPromptTokens = 5 * kPageTokens - 8;  // so that the reply crosses a page's end
constexpr int kReplyTokens = 20;
constexpr int kTurnEnd = 2 * kPageTokens + 10;
constexpr int kEdited = kTurnEnd + 20;
constexpr int kAddedTokens = 30;
static_assert(kPromptTokens + 2 * kReplyTokens + kAddedTokens <= kCacheTrialContext);

constexpr size_t kCheckpoints = 10;
constexpr size_t kPages = 32;

Trial trial_of(std::string name, Request request, std::vector<Token> prompt, int cached_pages) {
  request.prompt = std::move(prompt);
  request.max_tokens = kReplyTokens;
  request.cache = {.anchors = {kTurnEnd}};
  return {std::move(name), std::move(request), cached_pages * kPageTokens};
}

std::vector<Token> edited(std::vector<Token> prompt, int position) {
  prompt[position] = prompt[position] == 0 ? 1 : 0;
  return prompt;
}

}  // namespace

std::vector<Trial> make_cache_trials(std::span<const Trial> trials, Engine& cold) {
  const Request& greedy = trials[0].request;
  const Request& seeded = trials[1].request;
  std::vector<Token> prompt(kPromptTokens);
  for (size_t i = 0; i < prompt.size(); ++i) prompt[i] = greedy.prompt[i % greedy.prompt.size()];
  const Trial first = trial_of("first", greedy, prompt, 0);

  std::vector<Token> continued = prompt;
  const Outcome outcome = run_trials(cold, {&first, 1}, Arrival::kAlone);
  for (const Draw& draw : outcome.replies.front()) continued.push_back(draw.token);
  continued.insert(continued.end(), prompt.begin(), prompt.begin() + kAddedTokens);

  const std::vector<Token> other = edited(prompt, 0);
  Trial leader = trial_of("first of a pair", greedy, other, 0);
  leader.arrives_with_next = true;
  return {first,
          trial_of("repeated", seeded, prompt, 4),
          trial_of("edited", greedy, edited(prompt, kEdited), 2),
          trial_of("continued", seeded, continued, 5),
          leader,
          trial_of("second of a pair", seeded, edited(other, 3 * kPageTokens + 10), 3)};
}

CacheOptions cache_for_trials(CacheTier tier, const MemoryPlan& plan, const std::string& folder) {
  // The device gives half of its budget to checkpoints.
  const size_t bytes = 2 * std::max(kCheckpoints * plan.cache.checkpoint_bytes,
                                    kPages * (plan.kv_bytes / plan.capacity.pages));
  return {.on = true,
          .device_bytes = tier == CacheTier::kDevice ? bytes : 0,
          .host_bytes = tier == CacheTier::kHost ? bytes : 0,
          .folder = folder,
          .disk_bytes = 2 * bytes};
}

CacheHits count_hits(std::span<const Trial> trials, const Outcome& outcome, CacheTier tier) {
  CacheHits count{.tier = tier};
  for (size_t i = 0; i < trials.size(); ++i) {
    const CacheReport& report = outcome.caches[i];
    count.reused_tokens += report.reused;
    if (trials[i].cached == 0) continue;
    ++count.wanted;
    // Without recurrent state, the second of a pair needs only the pages of the first's lane.
    const bool shares_lane = trials[i - 1].arrives_with_next && report.tier == CacheTier::kDevice;
    if (report.reused >= trials[i].cached && (report.tier == tier || shares_lane)) ++count.hits;
  }
  return count;
}

}  // namespace lockstep::cli
