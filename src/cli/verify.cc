#include <algorithm>

#include "cli/cache_trials.h"
#include "cli/loading.h"
#include "cli/reports.h"
#include "cli/temporary_folder.h"
#include "cli/terminal.h"
#include "cli/trials.h"
#include "cli/verbs.h"
#include "ops/tree.h"

namespace lockstep::cli {
namespace {

constexpr int kDefaultWidth = 8;
constexpr int kDefaultBranches = 4;

struct Shape {
  int width = 0;
  int branches = 0;
};

// One way to run the trials, which must give the reference's replies.
struct Check {
  std::string name;
  std::optional<EngineOptions> engine;  // absent to go on with the engine of the row before
  Arrival arrival = Arrival::kTogether;
  std::optional<Shape> shape;     // of the drafts, in place of the engine's own
  std::optional<CacheTier> tier;  // it runs the cache's trials, which this must serve
};

class Verification {
 public:
  explicit Verification(const Settings& settings)
      : settings_(settings),
        device_(open_device(settings)),
        files_(settings),
        model_(*files_.checkpoint),
        trials_(make_trials(settings, model_)) {}

  VerifyReport run() {
    const EngineOptions plain = plain_options();
    const std::vector<Check> checks = list_checks(plain);
    VerifyReport report = heading();
    if (!settings_.json) print_heading(report);
    const Outcome reference = perform({"reference", plain, Arrival::kAlone});
    if (tries_cache_) cache_trials_ = make_cache_trials(trials_, *loaded_->engine);
    const Outcome cold = run_trials(*loaded_->engine, cache_trials_, Arrival::kAlone);
    for (const Trial& trial : cache_trials_) report.cache_requests.push_back(trial.name);
    for (const Check& check : checks) {
      const Outcome outcome = perform(check);
      CheckResult& result = report.checks.emplace_back();
      result.name = check.name;
      result.drafts = loaded_->draft.kind != DrafterKind::kOff;
      result.drafted = outcome.drafted;
      result.accepted = outcome.accepted;
      if (check.tier) result.cache = count_hits(cache_trials_, outcome, *check.tier);
      result.difference =
          first_difference((check.tier ? cold : reference).replies, outcome.replies);
      if (!settings_.json) print_result(result);
    }
    return report;
  }

 private:
  // Without drafts, and with a lane for each trial.
  EngineOptions plain_options() const {
    Settings undrafted = settings_;
    undrafted.draft = {.choice = DraftChoice{DrafterKind::kOff}};
    EngineOptions options = engine_options(undrafted, files_);
    options.lanes = static_cast<int>(trials_.size());
    options.tokens = model_.tokenizer().size();
    int needed = 0;
    for (const Trial& trial : trials_) {
      const Request& request = trial.request;
      needed = std::max(needed, static_cast<int>(request.prompt.size()) + request.max_tokens);
    }
    if (options.context == 0) options.context = needed;
    if (options.context < needed) {
      fail_usage("these requests need a context of {}; raise --context or leave it out", needed);
    }
    if (tries_cache_) options.context = std::max(options.context, kCacheTrialContext);
    return options;
  }

  std::vector<Check> list_checks(const EngineOptions& plain) const {
    // Only an engine of one lane takes so small a chunk, so the reference had another.
    EngineOptions chunked = plain;
    chunked.lanes = 1;
    chunked.step_rows = kPageTokens;
    std::vector<Check> checks{
        {"batched"},
        {fmt::format("prefill chunk {}", chunked.step_rows), chunked, Arrival::kAlone}};

    const DrafterKind chosen = settings_.draft.choice.value_or(DraftChoice{}).kind;
    const bool all = chosen == DrafterKind::kAuto || chosen == DrafterKind::kModel;
    if (all || chosen == DrafterKind::kLookup) add_drafter(DrafterKind::kLookup, plain, checks);
    if (all ? has_mtp_head(*files_.checkpoint) : chosen == DrafterKind::kMtp) {
      add_drafter(DrafterKind::kMtp, plain, checks);
    }
    if (chosen == DrafterKind::kModel) add_drafter(DrafterKind::kModel, plain, checks);
    if (chosen == DrafterKind::kOff) add_cache_checks("", plain, checks);
    return checks;
  }

  void add_drafter(DrafterKind kind, EngineOptions options, std::vector<Check>& checks) const {
    const Settings::Draft& chosen = settings_.draft;
    const Checkpoint* own = kind == DrafterKind::kModel ? files_.drafter.get() : nullptr;
    // This also refuses a drafter that does not fit, before anything is loaded.
    const std::string name =
        kind == DrafterKind::kLookup
            ? "lookup"
            : describe_drafter({*files_.checkpoint, own, settings_.kv}, *device_).name;
    // An engine of auto width has room for the other shapes, so one load serves all three.
    options.draft = {.kind = kind,
                     .model = own,
                     .lookup = chosen.lookup.value_or(true),
                     .forced = chosen.forced};
    checks.push_back({name + ", auto width", options});

    const int width = chosen.width > 0 ? chosen.width : kDefaultWidth;
    const int branches = chosen.branches > 0 ? chosen.branches : kDefaultBranches;
    const int trunk = std::min(width, kMaxTreeRows - branches);
    checks.push_back({.name = fmt::format("{}, chain of {}", name, width), .shape = Shape{width}});
    checks.push_back({.name = fmt::format("{}, tree of {}+{}", name, trunk, branches),
                      .shape = Shape{trunk, branches}});
    options.draft.width = width;
    add_cache_checks(name + ", ", options, checks);
  }

  // The second engine is the restart, and has only what the first left on the disk.
  void add_cache_checks(const std::string& prefix, EngineOptions options,
                        std::vector<Check>& checks) const {
    if (!tries_cache_) return;
    options.lanes = kCacheTrialLanes;
    options.context = kCacheTrialContext;
    options.cache.on = true;
    for (const CacheTier tier : {CacheTier::kDevice, CacheTier::kDisk, CacheTier::kHost}) {
      checks.push_back({.name = fmt::format("{}{} cache", prefix, tier_name(tier)),
                        .engine = options,
                        .arrival = Arrival::kInTurn,
                        .tier = tier});
    }
  }

  void load(EngineOptions options, std::optional<CacheTier> tier) {
    loaded_.reset();
    if (tier && tier != CacheTier::kDisk) folder_.emplace(std::filesystem::temp_directory_path());
    if (tier) {
      options.cache = cache_for_trials(*tier, plan_memory(*device_, *files_.checkpoint, options),
                                       folder_->path());
    }
    loaded_.emplace(settings_, *device_, *files_.checkpoint, options);
  }

  Outcome perform(const Check& check) {
    if (check.engine) load(*check.engine, check.tier);
    if (const auto& shape = check.shape) {
      loaded_->engine->reshape_drafts(shape->width, shape->branches,
                                      settings_.draft.lookup.value_or(false));
    }
    StatusLine status(settings_);
    status.show(check.name);
    return run_trials(*loaded_->engine, check.tier ? cache_trials_ : trials_, check.arrival);
  }

  VerifyReport heading() const {
    VerifyReport report;
    report.path = files_.path.string();
    report.device = device_->name();
    report.requests.reserve(trials_.size());
    for (const Trial& trial : trials_) report.requests.push_back(trial.name);
    report.reply_tokens = trials_.front().request.max_tokens;
    report.forced = settings_.draft.forced;
    return report;
  }

  static void print_heading(const VerifyReport& report) {
    print("{} on {}\n", report.path, report.device);
    print("{} replies of {} tokens, compared with each one alone and without drafts\n",
          report.requests.size(), report.reply_tokens);
    if (report.forced) {
      print("acceptance is forced to {} a round, so wrong drafts show as differences\n",
            *report.forced);
    }
    print("\n");
  }

  void print_result(const CheckResult& result) const {
    const std::string counts =
        result.drafts ? fmt::format(", {} of {} drafts accepted", result.accepted, result.drafted)
                      : "";
    const std::string hits =
        result.cache
            ? fmt::format(", {}{} of {} hits, {} tokens reused", result.missed() ? "ONLY " : "",
                          result.cache->hits, result.cache->wanted, result.cache->reused_tokens)
            : "";
    print("{:<24}{}{}{}{}\n", result.name, result.difference ? "DIFFERENT" : "same", hits, counts,
          result.weak() ? ", so this check is weak" : "");
    if (const auto& found = result.difference) {
      print("  request {} ({}), position {}: the {} is {}, not {}\n", found->request,
            (result.cache ? cache_trials_ : trials_)[found->request].name, found->position,
            found->field, found->actual, found->expected);
    }
  }

  const Settings& settings_;
  std::unique_ptr<Device> device_;
  ModelFiles files_;
  ChatModel model_;
  std::vector<Trial> trials_;
  const bool tries_cache_ = settings_.cache.on.value_or(true);
  std::vector<Trial> cache_trials_;
  std::optional<TemporaryFolder> folder_;
  std::optional<LoadedEngine> loaded_;
};

}  // namespace

Exit verify(const Settings& settings) {
  const VerifyReport report = Verification(settings).run();
  if (settings.json) print_json(report);
  if (!report.same()) fail("a reply differs from the reference");
  if (std::ranges::any_of(report.checks, &CheckResult::missed)) {
    fail("the cache served too few requests to be checked: memory or TMPDIR may be short of room");
  }
  if (!settings.json) print("\nevery token and log-probability has the same bits\n");
  return Exit::kSuccess;
}

}  // namespace lockstep::cli
