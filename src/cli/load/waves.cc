#include "cli/load/waves.h"

#include <fmt/core.h>

#include <algorithm>
#include <string_view>

#include "base/digest.h"
#include "cli/load/completions.h"
#include "cli/stopwatch.h"
#include "ops/sampler.h"

namespace lockstep::cli {
namespace {

constexpr double kWarmUpSeconds = 1;
constexpr int kWarmUpTokens = 16;

// Each is one token in common vocabularies.
constexpr std::string_view kWords[] = {
    "the",  "of",    "and",   "to",    "in",    "is",    "that",  "it",   "for",   "on",    "with",
    "as",   "was",   "by",    "at",    "from",  "time",  "year",  "way",  "day",   "world", "life",
    "hand", "part",  "place", "work",  "week",  "case",  "point", "home", "water", "room",  "book",
    "word", "side",  "kind",  "head",  "house", "power", "line",  "end",  "city",  "name",  "idea",
    "make", "know",  "take",  "see",   "come",  "think", "look",  "give", "find",  "tell",  "good",
    "new",  "first", "long",  "great", "small", "old",   "right", "high", "early"};
constexpr int kWordCount = std::size(kWords);
constexpr int kNumberWords = 3;
static_assert(kWordCount * kWordCount * kWordCount >= 2 * kMaxLoadRequests);

// The first words spell the number, so that prompts differ from their start.
std::string prompt_for(int number, int words) {
  std::string prompt;
  int digits = number;
  for (int position = 0; position < std::max(words, kNumberWords); ++position) {
    const uint64_t word =
        position < kNumberWords ? digits : scramble(scramble(number + 1) + position);
    prompt.append(position == 0 ? "" : " ").append(kWords[word % kWordCount]);
    digits /= kWordCount;
  }
  return prompt;
}

std::vector<std::string> prompts_for(const LoadPlan& plan, int first, int count) {
  std::vector<std::string> prompts(count);
  for (int i = 0; i < count; ++i) prompts[i] = prompt_for(first + i, plan.prompt_words);
  return prompts;
}

// By nearest rank, so that each is a value that was seen.
std::optional<Percentiles> percentiles(std::vector<double>& values) {
  if (values.empty()) return std::nullopt;
  std::ranges::sort(values);
  const auto at = [&](size_t percent) { return values[(values.size() * percent - 1) / 100]; };
  return Percentiles{at(50), at(99)};
}

class Tally {
 public:
  explicit Tally(int reply_tokens) : reply_tokens_(reply_tokens) {}

  void add(const Completion& reply) {
    if (!reply.failure.empty()) {
      if (failures_++ == 0) first_failure_ = reply.failure;
      return;
    }
    prompt_tokens_ += reply.prompt_tokens;
    cached_tokens_ += reply.cached_tokens;
    digest_ = digest(std::as_bytes(std::span(reply.text)), digest_);

    const std::vector<double>& arrivals = reply.arrivals;
    const double first = arrivals.empty() ? reply.finished : arrivals.front();
    waits_.push_back(first);
    for (size_t i = 1; i < arrivals.size(); ++i) gaps_.push_back(arrivals[i] - arrivals[i - 1]);
    if (arrivals.size() > 1 && reply.finished > first) {
      // No server says how many tokens a chunk holds, so the first is taken to hold the mean.
      const double later_tokens = reply_tokens_ * (1 - 1 / static_cast<double>(arrivals.size()));
      rates_.push_back(later_tokens / (reply.finished - first));
    }
  }

  LoadResult result(int lanes, double seconds) {
    const auto completed = static_cast<double>(waits_.size());
    LoadResult result;
    result.lanes = lanes;
    result.failures = failures_;
    result.first_failure = first_failure_;
    result.seconds = seconds;
    result.cached_tokens = cached_tokens_;
    result.goodput = completed * reply_tokens_ / seconds;
    if (!waits_.empty()) result.prompt_tokens = static_cast<double>(prompt_tokens_) / completed;
    if (const auto rates = percentiles(rates_)) result.decode_rate = rates->p50;
    result.first_token_seconds = percentiles(waits_);
    result.between_tokens_seconds = percentiles(gaps_);
    if (failures_ == 0) result.digest = fmt::format("{:016x}", digest_);
    return result;
  }

 private:
  int reply_tokens_;
  int failures_ = 0;
  std::string first_failure_;
  int64_t prompt_tokens_ = 0;
  int64_t cached_tokens_ = 0;
  uint64_t digest_ = 0;
  std::vector<double> waits_;  // for the first token, of each request that completed
  std::vector<double> gaps_;
  std::vector<double> rates_;
};

}  // namespace

std::optional<bool> LoadReport::same_output() const {
  const auto failed = [](const LoadResult& result) { return !result.digest; };
  if (results.size() < 2 || std::ranges::any_of(results, failed)) return std::nullopt;
  return std::ranges::count(results, results.front().digest, &LoadResult::digest) ==
         std::ssize(results);
}

std::optional<std::string> warm_up(HttpClient& client, const LoadPlan& plan, int lanes) {
  // Prompts of its own, which leave nothing in a server's cache for the timed ones.
  const std::vector<std::string> prompts = prompts_for(plan, plan.requests, lanes);
  const auto succeeded = [](const Completion& reply) { return reply.failure.empty(); };
  for (const Stopwatch watch; watch.seconds() < kWarmUpSeconds;) {
    const std::vector<Completion> replies =
        complete(client, plan.model, prompts, std::min(plan.reply_tokens, kWarmUpTokens));
    if (std::ranges::none_of(replies, succeeded)) return replies.front().failure;
  }
  return std::nullopt;
}

LoadResult run_waves(HttpClient& client, const LoadPlan& plan, int lanes) {
  Tally tally(plan.reply_tokens);
  double seconds = 0;
  for (int first = 0; first < plan.requests; first += lanes) {
    const std::vector<std::string> prompts = prompts_for(plan, first, lanes);
    const Stopwatch watch;
    const std::vector<Completion> replies =
        complete(client, plan.model, prompts, plan.reply_tokens);
    seconds += watch.seconds();
    for (const Completion& reply : replies) tally.add(reply);
  }
  return tally.result(lanes, seconds);
}

}  // namespace lockstep::cli
