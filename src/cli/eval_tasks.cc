#include <algorithm>

#include "chat/chat_model.h"
#include "cli/eval_sides.h"
#include "cli/input.h"
#include "cli/task_report.h"
#include "cli/terminal.h"
#include "cli/verbs.h"

namespace lockstep::cli {
namespace {

using tasks::Case;

constexpr int kDefaultReplyTokens = 16384;
constexpr int kDefaultLanes = 16;

// What a case states wins over the flags. Each has a seed of its own, the same on both sides.
ChatRequest make_request(const Settings& settings, const Case& task, size_t index) {
  Conversation conversation = task.conversation;
  if (!conversation.thinking) conversation.thinking = settings.think;
  conversation.think_budget = settings.max_think_tokens;
  SamplingOverrides sampling = settings.sampling;
  sampling.temperature = sampling.temperature.value_or(0);
  return {
      .prompt = std::move(conversation),
      .sampling = std::move(sampling),
      .seed = settings.seed.value_or(0) + index,
      .max_tokens = task.max_tokens.value_or(settings.max_tokens.value_or(kDefaultReplyTokens))};
}

// The cases on one side. Making this finds what the side would refuse, and reads no weights.
class TaskRun {
 public:
  TaskRun(const Side& side, std::string_view role, const std::vector<Case>& cases)
      : side_(side),
        role_(role),
        cases_(cases),
        model_(*side.files.checkpoint),
        options_(engine_options(side.settings, side.files)) {
    const RequestLimits limits = {.context = side.planned.capacity.context,
                                  .vocabulary = read_config(*side.files.checkpoint).vocabulary};
    int64_t longest = 0;
    for (const Case& task : cases) {
      try {
        prepared_.push_back(model_.prepare(make_request(side.settings, task, prepared_.size())));
        check_request(prepared_.back().request, limits);
      } catch (const Error& error) {
        fail_at(task, error.what());
      }
      const Request& request = prepared_.back().request;
      longest = std::max(longest, std::ssize(request.prompt) + request.max_tokens);
    }
    options_.context = static_cast<int>(std::min<int64_t>(longest, limits.context));
    const std::vector<int>& lanes = side.settings.eval.lanes;
    options_.lanes = static_cast<int>(
        std::min<size_t>(lanes.empty() ? kDefaultLanes : std::ranges::max(lanes), cases.size()));
    options_.tokens = model_.tokenizer().size();
    options_.draft = {};
  }

  TaskSide run() const {
    std::vector<TaskOutcome> outcomes(cases_.size());
    size_t ended = 0;
    std::optional<std::pair<size_t, std::string>> failure;
    const LoadedEngine loaded(side_.settings, *side_.device, *side_.files.checkpoint, options_);
    const auto submit = [&](size_t index) {
      tasks::Reply& reply = outcomes[index].reply;
      const ReplyEvents events = {
          .on_answer = [&reply](std::string_view text) { reply.answer += text; },
          .on_call =
              [&reply](std::string_view name) {
                reply.calls.push_back({.name = std::string(name)});
              },
          .on_arguments =
              [&reply](std::string_view piece) { reply.calls.back().arguments += piece; },
          .on_end =
              [&, index](const ReplyEnd& end) {
                outcomes[index].reply.cut_off =
                    end.call_cut || end.reason != FinishReason::kStopToken;
                if (end.reason == FinishReason::kFailed) failure.emplace(index, end.cause);
                ++ended;
              }};
      loaded.engine->submit(prepared_[index].request, model_.listener(prepared_[index], events));
    };

    StatusLine status(side_.settings);
    // A request reserves memory for its longest reply, so each waits here for a lane.
    for (size_t next = 0; ended < cases_.size();) {
      while (next < std::min(cases_.size(), ended + options_.lanes)) submit(next++);
      loaded.engine->step();
      if (failure) fail_at(cases_[failure->first], failure->second);
      status.show_bar(ended, cases_.size(),
                      fmt::format("the {}: {} of {} cases", role_, ended, cases_.size()));
    }
    status.clear();
    score(outcomes);
    return {side_.description(), std::move(outcomes)};
  }

 private:
  void score(std::vector<TaskOutcome>& outcomes) const {
    for (size_t index = 0; index < cases_.size(); ++index) {
      try {
        outcomes[index].fault = tasks::find_fault(cases_[index].expected, outcomes[index].reply);
      } catch (const Error& error) {
        fail_at(cases_[index], error.what());
      }
    }
    const auto cut =
        std::ranges::count_if(outcomes, [](const TaskOutcome& each) { return each.reply.cut_off; });
    if (cut > 0)
      log::warning("{} of the {}'s replies were cut off, and count as wrong", cut, role_);
  }

  [[noreturn]] void fail_at(const Case& task, std::string_view cause) const {
    fail("{}:{}: with the {}: {}", input_name(side_.settings.eval.tasks_file), task.line, role_,
         cause);
  }

  const Side& side_;
  std::string_view role_;
  const std::vector<Case>& cases_;
  ChatModel model_;
  EngineOptions options_;
  std::vector<PreparedRequest> prepared_;
};

std::vector<tasks::Pair> pairs_of(const TaskReport& report) {
  const TaskSide& other = report.reference ? *report.reference : report.model;
  std::vector<tasks::Pair> pairs;
  pairs.reserve(report.cases.size());
  for (size_t index = 0; index < report.cases.size(); ++index) {
    pairs.push_back({report.cases[index].kind(), report.model.outcomes[index].passed(),
                     other.outcomes[index].passed()});
  }
  return pairs;
}

}  // namespace

Exit eval_tasks(const Settings& settings) {
  const Stopwatch watch;
  const std::string& path = settings.eval.tasks_file;
  const std::vector<Case> cases = tasks::read_cases(read_input(path), input_name(path));
  const Side model(settings, open_device(settings));
  const std::unique_ptr<Side> reference = open_reference(model, ReferenceVocabulary::kAny);

  const TaskRun run(model, "model", cases);
  std::optional<TaskSide> compared;
  if (reference) compared = TaskRun(*reference, "reference", cases).run();
  TaskReport report{.cases = cases, .model = run.run(), .level = settings.eval.significance};
  report.reference = std::move(compared);
  report.tallies = tasks::tally(pairs_of(report), report.level);
  report.seconds = watch.seconds();

  if (reference && report.tallies.back().reference_passed() == 0) {
    log::warning("the reference passes no case, so no loss can show");
  }
  if (settings.json) {
    print_json(report);
  } else {
    print_text(report);
  }
  return report.significant_loss() ? Exit::kLoss : Exit::kSuccess;
}

}  // namespace lockstep::cli
