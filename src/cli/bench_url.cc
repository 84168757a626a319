#include <algorithm>
#include <numeric>

#include "base/log.h"
#include "cli/load/completions.h"
#include "cli/load/waves.h"
#include "cli/reports.h"
#include "cli/terminal.h"
#include "cli/verbs.h"

namespace lockstep::cli {
namespace {

constexpr int kDefaultPromptWords = 32;  // short, so that decode dominates

int only_length(const std::vector<int>& lengths, std::string_view flag) {
  if (lengths.size() != 1 || lengths.front() == 0) {
    fail_usage("with --url, {} takes one length, of at least 1", flag);
  }
  return lengths.front();
}

// Rounded up so that every concurrency sends the same requests in full waves.
int request_count(const Settings::Bench& chosen) {
  if (chosen.lanes.empty()) fail_usage("there is nothing to measure: give --lanes a number");
  int multiple = 1;
  for (const int lanes : chosen.lanes) {
    multiple = std::min(std::lcm(multiple, lanes), kMaxLoadRequests + 1);
  }
  const int count = round_up(chosen.requests, multiple);
  if (count > kMaxLoadRequests) {
    fail_usage("full waves at each of these --lanes take more than {} requests", kMaxLoadRequests);
  }
  return count;
}

void print_report(const LoadReport& report) {
  const auto figure = [](std::optional<double> value) {
    return value ? fmt::format("{:.1f}", *value) : "-";
  };
  const auto milliseconds = [](const std::optional<Percentiles>& seconds) {
    return seconds ? fmt::format("{:.2f} / {:.2f}", seconds->p50 * 1e3, seconds->p99 * 1e3) : "-";
  };
  print("{} at {}\n", log::printable(report.plan.model), report.url);
  print("{} requests for {} tokens at each concurrency; times are p50 / p99\n\n",
        report.plan.requests, report.plan.reply_tokens);
  std::vector<std::vector<std::string>> table{{"lanes", "prompt", "goodput tok/s", "request tok/s",
                                               "first token ms", "between ms", "failures",
                                               "digest"}};
  for (const LoadResult& result : report.results) {
    table.push_back({std::to_string(result.lanes), figure(result.prompt_tokens),
                     figure(result.goodput), figure(result.decode_rate),
                     milliseconds(result.first_token_seconds),
                     milliseconds(result.between_tokens_seconds), std::to_string(result.failures),
                     result.digest.value_or("-")});
  }
  print_table(table, ">>>>>>><");
  if (const std::optional<bool> same = report.same_output()) {
    print("\nthe output is {} at every concurrency\n", *same ? "the same" : "not the same");
  }
}

}  // namespace

Exit bench_url(const Settings& settings) {
  const Settings::Bench& chosen = settings.bench;
  LoadReport report;
  LoadPlan& plan = report.plan;
  plan.requests = request_count(chosen);
  plan.prompt_words =
      chosen.prefill ? only_length(*chosen.prefill, "--prefill") : kDefaultPromptWords;
  plan.reply_tokens = only_length(chosen.decode, "--decode");
  HttpClient client(chosen.url, chosen.api_key);
  report.url = client.url();
  plan.model = settings.model.empty() ? first_model(client) : settings.model;

  StatusLine status(settings);
  for (const int lanes : chosen.lanes) {
    status.show(fmt::format("{} requests, {} at once", plan.requests, lanes));
    // A server that fails only under more load still gets its report.
    const std::optional<std::string> failure = warm_up(client, plan, lanes);
    if (failure && report.results.empty()) fail("{}/completions: {}", report.url, *failure);
    report.results.push_back(run_waves(client, plan, lanes));
  }
  status.clear();

  if (settings.json) {
    print_json(report);
  } else {
    print_report(report);
  }
  for (const LoadResult& result : report.results) {
    if (result.cached_tokens > 0) {
      log::warning(
          "at --lanes {} the server took {} prompt tokens from its cache, which flatters it",
          result.lanes, result.cached_tokens);
    }
    if (result.failures == 0) continue;
    fail("{} of {} requests failed at --lanes {}; the first: {}", result.failures, plan.requests,
         result.lanes, result.first_failure);
  }
  return Exit::kSuccess;
}

}  // namespace lockstep::cli
