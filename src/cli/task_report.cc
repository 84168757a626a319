#include "cli/task_report.h"

#include <algorithm>

#include "cli/json_output.h"
#include "cli/terminal.h"

namespace lockstep::cli {
namespace {

using Json = nlohmann::ordered_json;
using Row = std::vector<std::string>;
using tasks::Tally;

constexpr size_t kMostListed = 20;

// What the reference passed and the model did not, or the reverse. Empty if they agree.
std::string_view change(const TaskReport& report, size_t index) {
  const bool passed = report.model.outcomes[index].passed();
  if (!report.reference || report.reference->outcomes[index].passed() == passed) return "";
  return passed ? "gained" : "lost";
}

std::string score(int passed, int cases) {
  return fmt::format("{} ({:.1f}%)", passed, 100.0 * passed / cases);
}

void print_scores(const TaskReport& report) {
  std::vector<Row> table{{"kind", "cases", "passed", "reference", "lost", "gained", "p", ""}};
  for (const Tally& sum : report.tallies) {
    const char* verdict = sum.lost > sum.gained ? "significant loss" : "significant gain";
    table.push_back({std::string(sum.kind), std::to_string(sum.cases), score(sum.passed, sum.cases),
                     score(sum.reference_passed(), sum.cases), std::to_string(sum.lost),
                     std::to_string(sum.gained), fmt::format("{:.3g}", sum.p_value),
                     sum.significant ? verdict : ""});
  }
  if (!report.reference) {
    for (Row& row : table) row.resize(3);
  }
  print("\n");
  print_table(table, "<>>>>>><");
}

// Those that changed, losses first, or without a reference those that failed.
void print_cases(const TaskReport& report) {
  std::vector<Row> rows;
  std::vector<Row> gains;
  for (size_t index = 0; index < report.cases.size(); ++index) {
    const tasks::Case& task = report.cases[index];
    const TaskOutcome& outcome = report.model.outcomes[index];
    if (report.reference ? change(report, index).empty() : outcome.passed()) continue;
    const std::string_view fault =
        outcome.passed() ? report.reference->outcomes[index].fault : outcome.fault;
    (outcome.passed() ? gains : rows)
        .push_back({std::string(report.reference ? change(report, index) : "failed"), task.id,
                    std::to_string(task.line), std::string(task.kind()), std::string(fault)});
  }
  rows.insert(rows.end(), gains.begin(), gains.end());
  if (rows.empty()) return;
  const size_t unlisted = rows.size() - std::min(rows.size(), kMostListed);
  rows.resize(rows.size() - unlisted);
  rows.insert(rows.begin(), Row{"", "case", "line", "kind", "fault"});
  print("\n");
  print_table(rows, "<<><<");
  if (unlisted > 0) print("and {} more; --json gives all, with their replies\n", unlisted);
}

Json outcome_object(const TaskOutcome& outcome) {
  Json calls = Json::array();
  for (const ToolCall& call : outcome.reply.calls)
    calls.push_back({{"name", call.name}, {"arguments", call.arguments}});
  return {{"passed", outcome.passed()},
          {"fault", outcome.passed() ? Json() : Json(outcome.fault)},
          {"answer", outcome.reply.answer},
          {"calls", std::move(calls)}};
}

Json score_object(const Tally& sum, bool compared) {
  const Json comparison = {{"reference_passed", sum.reference_passed()},
                           {"lost", sum.lost},
                           {"gained", sum.gained},
                           {"p_value", sum.p_value},
                           {"significant", sum.significant}};
  return {
      {"cases", sum.cases}, {"passed", sum.passed}, {"comparison", compared ? comparison : Json()}};
}

Json case_object(const TaskReport& report, size_t index) {
  const tasks::Case& task = report.cases[index];
  return {
      {"id", task.id},
      {"line", task.line},
      {"kind", task.kind()},
      {"change", change(report, index).empty() ? Json() : Json(change(report, index))},
      {"model", outcome_object(report.model.outcomes[index])},
      {"reference", report.reference ? outcome_object(report.reference->outcomes[index]) : Json()}};
}

}  // namespace

bool TaskReport::significant_loss() const {
  return std::ranges::any_of(
      tallies, [](const Tally& sum) { return sum.significant && sum.lost > sum.gained; });
}

void print_text(const TaskReport& report) {
  std::vector<Row> heading{{"model", report.model.description.text()}};
  if (report.reference) heading.push_back({"reference", report.reference->description.text()});
  heading.push_back({"cases", fmt::format("{}, in {:.1f} s", report.cases.size(), report.seconds)});
  print_table(heading, "<<");
  print_scores(report);
  print_cases(report);
  if (report.reference) {
    print("\n{} significant loss at the level {:g}.\n", report.significant_loss() ? "A" : "No",
          report.level);
  }
}

void print_json(const TaskReport& report) {
  Json object{{"version", LOCKSTEP_VERSION}};
  object.update(side_object(report.model.description));
  object["reference"] = report.reference ? side_object(report.reference->description) : Json();
  object["significant_loss"] = report.significant_loss();
  object["seconds"] = report.seconds;
  for (const Tally& sum : report.tallies) {
    object["scores"][std::string(sum.kind)] = score_object(sum, report.reference.has_value());
  }
  Json& cases = object["cases"];
  for (size_t index = 0; index < report.cases.size(); ++index)
    cases.push_back(case_object(report, index));
  print_object(object);
}

}  // namespace lockstep::cli
