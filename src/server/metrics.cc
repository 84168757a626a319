#include "server/metrics.h"

#include <fmt/core.h>

#include <algorithm>

#include "engine/cache/tier_name.h"

namespace lockstep::server {
namespace {

std::string heading(std::string_view name, std::string_view type, std::string_view help) {
  return fmt::format("# HELP lockstep_{0} {2}\n# TYPE lockstep_{0} {1}\n", name, type, help);
}

std::string heading(std::string_view name, std::string_view help) {
  return heading(name, name.ends_with("_total") ? "counter" : "gauge", help);
}

std::string scalar(std::string_view name, uint64_t value, std::string_view help) {
  return heading(name, help) + fmt::format("lockstep_{} {}\n", name, value);
}

std::string by_tier(std::string_view name, const auto& values, std::string_view help) {
  std::string out = heading(name, help);
  for (size_t tier = 0; tier < values.size(); ++tier) {
    out += fmt::format("lockstep_{}{{tier=\"{}\"}} {}\n", name,
                       tier_name(static_cast<CacheTier>(tier)), values[tier]);
  }
  return out;
}

std::string cache_text(const CacheStats& cache) {
  return by_tier("cache_bytes", cache.bytes, "Bytes that the prefix cache holds.") +
         by_tier("cache_hits_total", cache.hits, "Sequences that began past a cached prefix.") +
         by_tier("cache_reused_tokens_total", cache.reused_tokens, "Prompt tokens not read.") +
         scalar("cache_misses_total", cache.misses, "Sequences that read their whole prompt.") +
         scalar("cache_evicted_tokens_total", cache.evicted_tokens,
                "Prompt tokens read only because an entry had been given up.") +
         scalar("cache_reread_tokens_total", cache.reread_tokens,
                "Tokens read again while idle, so that replies are cached.");
}

std::string memory_text(const MemoryPlan& plan) {
  const std::pair<const char*, size_t> parts[] = {{"weights", plan.weight_bytes},
                                                  {"state", plan.state_bytes},
                                                  {"kv", plan.kv_bytes},
                                                  {"checkpoints", plan.cache.bytes()},
                                                  {"working", plan.working_bytes}};
  std::string out = heading("memory_bytes", "Bytes of the device that were set aside at start.");
  for (const auto& [use, bytes] : parts) {
    out += fmt::format("lockstep_memory_bytes{{use=\"{}\"}} {}\n", use, bytes);
  }
  return out;
}

}  // namespace

Metrics::Metrics(const MemoryPlan& plan)
    : plan_(plan),
      first_token_{{0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300}},
      later_token_{{0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 1, 5}} {}

void Metrics::count_request(std::string_view route, int status) {
  const std::lock_guard lock(mutex_);
  ++requests_[{route, status}];
}

void Metrics::observe_first_token(Seconds since_queued) {
  const std::lock_guard lock(mutex_);
  first_token_.observe(since_queued);
}

void Metrics::observe_later_token(Seconds since_previous) {
  const std::lock_guard lock(mutex_);
  later_token_.observe(since_previous);
}

std::string Metrics::text(const EngineStats& engine) const {
  // Copies, so that the engine's thread does not wait for the formatting.
  std::unique_lock lock(mutex_);
  const auto requests = requests_;
  const Histogram first_token = first_token_;
  const Histogram later_token = later_token_;
  lock.unlock();

  std::string out = scalar("queued", engine.queued, "Sequences that wait for a lane.");
  out += scalar("lanes", plan_.capacity.slots, "Sequences that can run together.");
  out += scalar("lanes_used", engine.running, "Lanes that hold a sequence.");
  out += scalar("lanes_stalled", engine.stalled, "Used lanes that wait for KV pages.");
  out += scalar("kv_pages", plan_.capacity.pages, "KV pages in the pool.");
  out += scalar("kv_pages_used", engine.pages_used, "KV pages of the pool that are in use.");
  out += scalar("kv_pages_swapped", engine.pages_swapped, "KV pages that lie in host memory.");
  out += scalar("kv_pages_swapped_out_total", engine.total_pages_swapped_out,
                "KV pages moved to host memory.");
  out += scalar("steps_total", engine.total_steps, "Passes of the model.");
  out += scalar("prompt_tokens_total", engine.total_prompt_tokens, "Prompt tokens read.");
  out += scalar("generated_tokens_total", engine.total_generated_tokens, "Tokens generated.");
  out += scalar("drafted_tokens_total", engine.total_drafted_tokens, "Guesses that were verified.");
  out += scalar("accepted_tokens_total", engine.total_accepted_tokens,
                "Guesses that became generated tokens.");
  out += cache_text(engine.cache);
  out += memory_text(plan_);
  out += heading("requests_total", "Finished requests; 499 means that the client left.");
  for (const auto& [labels, count] : requests) {
    out += fmt::format("lockstep_requests_total{{route=\"{}\",status=\"{}\"}} {}\n", labels.first,
                       labels.second, count);
  }
  out += first_token.text("time_to_first_token_seconds", "From queueing to a reply's first token.");
  out += later_token.text("time_between_tokens_seconds", "From one token of a reply to the next.");
  return out;
}

void Metrics::Histogram::observe(Seconds value) {
  ++counts[std::ranges::lower_bound(bounds, value.count()) - bounds.begin()];
  sum += value.count();
}

std::string Metrics::Histogram::text(std::string_view name, std::string_view help) const {
  std::string out = heading(name, "histogram", help);
  uint64_t total = 0;
  for (size_t i = 0; i < counts.size(); ++i) {
    total += counts[i];
    const std::string bound = i < bounds.size() ? fmt::format("{}", bounds[i]) : "+Inf";
    out += fmt::format("lockstep_{}_bucket{{le=\"{}\"}} {}\n", name, bound, total);
  }
  return out + fmt::format("lockstep_{0}_sum {1}\nlockstep_{0}_count {2}\n", name, sum, total);
}

}  // namespace lockstep::server
