// Load of a fixed concurrency: a wave's requests start together, and the next wave waits for all.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::cli {

class HttpClient;

inline constexpr int kMaxLoadRequests = 1 << 16;

// The same at every concurrency.
struct LoadPlan {
  std::string model;
  int requests = 0;  // a multiple of every concurrency
  int prompt_words = 0;
  int reply_tokens = 0;
};

struct Percentiles {
  double p50 = 0;
  double p99 = 0;
};

// Requests that failed count in `seconds`, and in no other figure. What no request showed is unset.
struct LoadResult {
  int lanes = 0;
  int failures = 0;
  std::string first_failure;
  double seconds = 0;
  double goodput = 0;                   // tokens a second
  std::optional<double> prompt_tokens;  // the mean
  int64_t cached_tokens = 0;            // of all prompts together
  std::optional<double> decode_rate;    // the median request's tokens a second
  std::optional<Percentiles> first_token_seconds;
  std::optional<Percentiles> between_tokens_seconds;
  std::optional<std::string> digest;  // unset after a failure
};

struct LoadReport {
  std::string url;
  LoadPlan plan;
  std::vector<LoadResult> results;

  // Unset unless there are several results, each with a digest.
  std::optional<bool> same_output() const;
};

// Sends short replies for about a second. Returns why, if every request of a wave fails.
std::optional<std::string> warm_up(HttpClient& client, const LoadPlan& plan, int lanes);

LoadResult run_waves(HttpClient& client, const LoadPlan& plan, int lanes);

}  // namespace lockstep::cli
