// What `eval --tasks` finds out. The field names of its JSON form are a public interface.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "cli/reports.h"
#include "tasks/scoring.h"
#include "tasks/tally.h"

namespace lockstep::cli {

struct TaskOutcome {
  bool passed() const { return fault.empty(); }

  tasks::Reply reply;
  std::string_view fault;
};

struct TaskSide {
  EvalSide description;
  std::vector<TaskOutcome> outcomes;  // of each case
};

struct TaskReport {
  bool significant_loss() const;

  std::span<const tasks::Case> cases;
  TaskSide model;
  std::optional<TaskSide> reference;
  std::vector<tasks::Tally> tallies;
  double level = 0;  // of significance
  double seconds = 0;
};

void print_text(const TaskReport& report);
void print_json(const TaskReport& report);

}  // namespace lockstep::cli
