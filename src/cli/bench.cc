#include <algorithm>
#include <cmath>

#include "chat/chat_model.h"
#include "cli/bench_traffic.h"
#include "cli/bench_turns.h"
#include "cli/caching.h"
#include "cli/input.h"
#include "cli/reports.h"
#include "cli/temporary_folder.h"
#include "cli/terminal.h"
#include "cli/verbs.h"
#include "cli/workload.h"
#include "engine/profile/device.h"
#include "engine/profile/trace.h"
#include "ops/tree.h"

namespace lockstep::cli {
namespace {

using Kind = BenchCase::Kind;

constexpr double kWarmUpSeconds = 1;
constexpr int kDefaultPrefill = 512;

bool profiles(const Settings::Bench& chosen) { return chosen.profile || chosen.trace_file; }

std::vector<BenchCase> list_cases(const Settings::Bench& chosen) {
  const std::vector<int> prefill = chosen.prefill.value_or(std::vector{kDefaultPrefill});
  std::vector<BenchCase> cases;
  for (const Kind kind : {Kind::kPrefill, Kind::kDecode}) {
    for (const int length : kind == Kind::kPrefill ? prefill : chosen.decode) {
      for (const int depth : chosen.depth) {
        for (const int lanes : chosen.lanes) {
          if (length > 0) cases.push_back({kind, length, depth, lanes});
        }
      }
    }
  }
  if (cases.empty() && chosen.turn.empty()) {
    fail_usage("there is nothing to measure: give --prefill or --decode a length");
  }
  if (cases.empty() && profiles(chosen)) {
    fail_usage("there is nothing to profile: give --prefill or --decode a length");
  }
  return cases;
}

bool drafts(const Settings& settings) {
  return settings.draft.choice && settings.draft.choice->kind != DrafterKind::kOff;
}

// The lengths of a case's sequences.
struct Schedule {
  // A lane brings up to `lane_rows` to a step, and gains as many tokens.
  Schedule(const BenchCase& what, int repeat, int step_rows, int lane_rows) {
    if (what.kind == Kind::kPrefill) {
      prompt_tokens = what.depth + what.length;
      return;
    }
    prompt_tokens = std::max(what.depth, 1);
    // Reading a deep prompt for each run would take far longer than the runs.
    if (int64_t{repeat - 1} * what.length <= what.depth / 10) runs = repeat;
    // The first lanes decode while the last still read, and take rows of the step from them.
    const int chunk =
        std::max(kPageTokens, step_rows - round_up(what.lanes * lane_rows, kPageTokens));
    const int head_start = (what.lanes - 1) * divide_up(prompt_tokens, chunk) * lane_rows;
    // Each run may overshoot, and the reply's limit must not narrow the last round.
    max_tokens += head_start + runs * what.length + (runs + 1) * (lane_rows - 1);
  }

  int context() const { return prompt_tokens + max_tokens; }

  int prompt_tokens = 0;
  int max_tokens = 1;
  int runs = 1;  // that follow one another in the same sequences
};

BenchRound mean_round(const Sample& sample) {
  const PhaseSeconds& sum = sample.phases;
  return {.phases = {.verify = sum.verify / sample.steps,
                     .commit = sum.commit / sample.steps,
                     .draft = sum.draft / sample.steps},
          .host_seconds = (sample.seconds - sum.verify - sum.commit - sum.draft) / sample.steps,
          .drafted = sample.drafted / sample.lanes,
          .tokens = sample.tokens / sample.lanes};
}

class Bench {
 public:
  explicit Bench(const Settings& settings)
      : settings_(settings),
        cases_(list_cases(settings.bench)),
        trace_(settings.bench.trace_file),
        device_(open_device(settings)),
        profiled_(*device_),
        files_(settings),
        step_rows_(settings.prefill_chunk > 0
                       ? settings.prefill_chunk
                       : std::min(device_->preferred_rows(), kModestStepRows)),
        request_(guided_request()),
        options_(options_for_cases()),
        traffic_(*files_.checkpoint, *device_, settings.kv),
        bandwidth_(device_->measure_bandwidth()),  // while the memory is still free
        loaded_(load()) {}

  BenchReport run() {
    StatusLine status(settings_);
    std::vector<BenchResult> results;
    for (const BenchCase& what : cases_) {
      status.show_bar(results.size(), cases_.size(), what.title());
      warm_up(what);
      results.push_back(measure(what));
      if (profiles(settings_.bench)) add_profile(results.back());
    }
    if (trace_) trace_->publish();
    status.clear();
    BenchReport report{Setup(settings_, files_, *device_, loaded_),
                       {.bandwidth = bandwidth_, .teraflops = settings_.bench.peak_teraflops},
                       std::move(results)};
    report.turns = measure_turns(settings_, loaded_,
                                 folder_ ? [this] { restart(); } : std::function<void()>());
    report.schema_file = settings_.schema_file.value_or("");
    return report;
  }

 private:
  Request guided_request() {
    const std::optional<std::string> schema = read_schema(settings_);
    if (!schema) return {};
    chat_.emplace(*files_.checkpoint);
    return chat_->prepare({.prompt = std::vector<Token>{0}, .schema = schema}).request;
  }

  LoadedEngine load() {
    Device& device = profiles(settings_.bench) ? profiled_ : *device_;
    return {settings_, device, *files_.checkpoint, options_};
  }

  void restart() {
    loaded_.engine.reset();
    loaded_ = load();
  }

  Schedule schedule_of(const BenchCase& what) const {
    const int width = settings_.draft.width;
    const bool chain = width > 0 && !settings_.draft.lookup.value_or(false);
    const int lane_rows = chain ? width + settings_.draft.branches : kMaxTreeRows;
    return {what, settings_.bench.repeat, step_rows_, drafts(settings_) ? lane_rows : 1};
  }

  EngineOptions options_for_cases() {
    EngineOptions options = engine_options(settings_, files_);
    if (!drafts(settings_)) options.draft.kind = DrafterKind::kOff;
    int needed = 0;
    for (const BenchCase& what : cases_) {
      needed = std::max(needed, schedule_of(what).context());
      options.lanes = std::max(options.lanes, what.lanes);
    }
    for (const int depth : settings_.bench.depth) {
      for (const int turn : settings_.bench.turn) needed = std::max(needed, depth + turn + 1);
    }
    if (options.context == 0) options.context = needed;
    if (options.context < needed) {
      fail_usage("these cases need a context of {}; raise --context or leave it out", needed);
    }
    if (chat_) options.tokens = chat_->tokenizer().size();
    if (settings_.cache.on.value_or(false)) add_cache(settings_, files_, *device_, options);
    // Synthetic prompts must neither meet those of an earlier run nor push real ones out.
    if (std::string& folder = options.cache.folder; !folder.empty()) {
      folder = folder_.emplace(folder).path();
    }
    return options;
  }

  // Brings clocks and power to their steady state. It leaves out the depth, whose reading would
  // take the whole of the time.
  void warm_up(BenchCase what) const {
    what.depth = 0;
    const Schedule schedule = schedule_of(what);
    const Stopwatch watch;
    while (watch.seconds() < kWarmUpSeconds) {
      const Workload workload(*loaded_.engine, what.lanes, schedule.prompt_tokens,
                              schedule.max_tokens, request_);
      while (!loaded_.engine->idle() && watch.seconds() < kWarmUpSeconds) loaded_.engine->step();
    }
  }

  BenchResult measure(const BenchCase& what) const {
    const Schedule schedule = schedule_of(what);
    const bool decodes = what.kind == Kind::kDecode;
    BenchResult result{what};
    std::vector<Sample> samples;
    while (std::ssize(samples) < settings_.bench.repeat) {
      Workload workload(*loaded_.engine, what.lanes, schedule.prompt_tokens, schedule.max_tokens,
                        request_);
      const Sample reading = workload.prefill(what.depth);
      for (int run = 0; run < schedule.runs; ++run) {
        samples.push_back(decodes ? workload.decode(what.length) : reading);
      }
      if (!settings_.draft.forced) take_digests(workload, result);
    }
    summarize(samples, result);
    return result;
  }

  // A run of its own, since watching every kernel slows a step a little.
  void add_profile(BenchResult& result) {
    const Schedule schedule = schedule_of(result);
    const bool decodes = result.kind == Kind::kDecode;
    Workload workload(*loaded_.engine, result.lanes, schedule.prompt_tokens, schedule.max_tokens,
                      request_);
    if (decodes) workload.prefill(result.depth);
    const profile::Timeline timeline = profiled_.record(result.depth, [&] {
      decodes ? workload.decode(result.length) : workload.prefill(result.depth);
    });
    if (settings_.bench.profile) result.profile = profile::summarize(timeline);
    if (trace_) trace_->add(result.title(), timeline);
  }

  static void take_digests(Workload& workload, BenchResult& result) {
    const int tokens = result.kind == Kind::kDecode ? result.length + 1 : 1;
    workload.reach(tokens);
    const std::string digest = workload.digest(result.lanes, tokens);
    if (result.digest && digest != *result.digest) {
      fail("two runs of one {} case gave different tokens: a fault in Lockstep or the device",
           result.kind_name());
    }
    result.digest = digest;
    result.lane_0_digest = workload.digest(1, tokens);
  }

  // Of an even number of runs, the slower middle one counts, so that all figures are of one run.
  void summarize(std::vector<Sample> samples, BenchResult& result) const {
    for (const Sample& sample : samples) result.samples.push_back(sample.tokens_per_second());
    std::ranges::sort(samples, {}, &Sample::tokens_per_second);
    const Sample& median = samples[(samples.size() - 1) / 2];
    result.tokens_per_second = median.tokens_per_second();
    result.step_seconds = median.seconds / median.steps;
    result.step_launches = static_cast<int>(std::lround(median.launches / median.steps));
    result.step_bytes = traffic_.per_step(median);
    result.bandwidth_share =
        static_cast<double>(result.step_bytes) / result.step_seconds / bandwidth_;
    if (result.kind == Kind::kDecode && loaded_.draft.kind != DrafterKind::kOff)
      result.round = mean_round(median);
  }

  const Settings& settings_;
  std::vector<BenchCase> cases_;
  std::optional<profile::TraceFile> trace_;
  std::unique_ptr<Device> device_;
  profile::ProfiledDevice profiled_;  // the engine's, only if it is asked for
  ModelFiles files_;
  int step_rows_;                  // the fewest that the engine may choose
  std::optional<ChatModel> chat_;  // with --schema
  std::optional<TemporaryFolder> folder_;
  Request request_;
  EngineOptions options_;
  Traffic traffic_;
  double bandwidth_;
  LoadedEngine loaded_;
};

}  // namespace

Exit bench(const Settings& settings) {
  if (!settings.bench.url.empty()) return bench_url(settings);
  if (settings.draft.forced && !drafts(settings)) {
    fail_usage("--force-accepted needs a drafter: give --draft");
  }
  if (!settings.bench.turn.empty() && !settings.cache.on.value_or(false)) {
    fail_usage("--turn needs --cache on");
  }
  const BenchReport report = Bench(settings).run();
  if (settings.json) {
    print_json(report);
  } else {
    print_text(report);
  }
  return Exit::kSuccess;
}

}  // namespace lockstep::cli
