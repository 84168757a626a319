#include <cmath>

#include "base/units.h"
#include "cli/reports.h"
#include "cli/terminal.h"

namespace lockstep::cli {
namespace {

using Table = std::vector<std::vector<std::string>>;

std::string milliseconds(double seconds) { return fmt::format("{:.3f}", seconds * 1000); }

std::string figure(std::optional<double> value, int digits, const char* unit = "") {
  return value ? fmt::format("{:.{}f}{}", *value, digits, unit) : "-";
}

std::string percent(std::optional<double> share) {
  return share ? figure(*share * 100, 1, "%") : "-";
}

// A mean over steps, which is most often whole.
std::string count(double mean) { return figure(mean, mean == std::floor(mean) ? 0 : 1); }

std::string sensor(std::optional<double> value, const char* unit) {
  return value ? figure(value, 0, unit) : "unavailable";
}

void print_steps(const BenchReport& report) {
  Table table{{"kind", "length", "depth", "lanes", "tok/s", "ms/step", "launches", "bytes/step",
               "share", "digest", "lane 0"}};
  for (const BenchResult& result : report.results) {
    if (result.round) continue;
    table.push_back(
        {result.kind_name(), std::to_string(result.length), std::to_string(result.depth),
         std::to_string(result.lanes), fmt::format("{:.1f}", result.tokens_per_second),
         milliseconds(result.step_seconds), std::to_string(result.step_launches),
         format_bytes(result.step_bytes), fmt::format("{:.1f}%", result.bandwidth_share * 100),
         result.digest.value_or("-"), result.lane_0_digest.value_or("-")});
  }
  if (table.size() == 1) return;
  print("\nshare is of the memory bandwidth, measured as {:.1f} GB/s\n\n",
        report.limits.bandwidth / 1e9);
  print_table(table, "<>>>>>>>><<");
}

void print_rounds(const BenchReport& report) {
  const std::optional<int> forced = report.setup.drafter.options.forced;
  Table table{{"kind", "length", "depth", "lanes", forced ? "forced tok/s" : "tok/s", "ms/round",
               "draft", "verify", "commit", "host", "launches", "drafted", "tok/round", "digest",
               "lane 0"}};
  for (const BenchResult& result : report.results) {
    if (!result.round) continue;
    const BenchRound& round = *result.round;
    table.push_back({result.kind_name(), std::to_string(result.length),
                     std::to_string(result.depth), std::to_string(result.lanes),
                     fmt::format("{:.1f}", result.tokens_per_second),
                     milliseconds(result.step_seconds), milliseconds(round.phases.draft),
                     milliseconds(round.phases.verify), milliseconds(round.phases.commit),
                     milliseconds(round.host_seconds), std::to_string(result.step_launches),
                     fmt::format("{:.2f}", round.drafted), fmt::format("{:.2f}", round.tokens),
                     result.digest.value_or("-"), result.lane_0_digest.value_or("-")});
  }
  if (table.size() == 1) return;
  print("\ntok/s is of all lanes together; drafted and tok/round are of one lane in a round\n");
  if (forced) {
    print("acceptance is forced to {} a round, so tok/s and tok/round are not the model's\n",
          *forced);
  }
  print("\n");
  print_table(table, "<>>>>>>>>>>>><<");
}

void print_turns(const BenchReport& report) {
  Table table{{"turn", "depth", "restart", "first token ms", "reused", "tier"}};
  for (const TurnResult& turn : report.turns) {
    table.push_back({std::to_string(turn.length), std::to_string(turn.depth),
                     turn.restart ? "yes" : "no", milliseconds(turn.seconds),
                     std::to_string(turn.cache.reused),
                     turn.cache.reused > 0 ? tier_name(turn.cache.tier) : "-"});
  }
  if (table.size() == 1) return;
  print("\n");
  print_table(table, ">><>><");
}

void print_profile(const BenchResult& result, const profile::Limits& limits) {
  const profile::Summary& step = *result.profile;
  const auto row = [&](const profile::OpSummary& op, std::string phase) -> Table::value_type {
    return {std::move(phase),
            op.op,
            op.shape,
            op.route,
            count(op.calls),
            count(op.launches),
            figure(op.seconds * 1e6, 1),
            percent(op.seconds / step.seconds),
            figure(op.gap_seconds * 1e6, 1),
            op.bytes > 0 ? format_bytes(std::llround(op.bytes)) : "-",
            percent(op.bandwidth_share(limits)),
            figure(op.teraflops(), 3),
            percent(op.peak_share(limits))};
  };
  Table table{{"phase", "op", "shape", "route", "calls", "launches", "us", "of step", "gaps us",
               "bytes", "share", "TFLOP/s", "of peak"}};
  for (const profile::OpSummary& op : step.ops) table.push_back(row(op, op.phase));
  table.push_back(row(step.total, "all"));
  if (!limits.teraflops) {
    for (Table::value_type& cells : table) cells.pop_back();
  }

  print("\n{}: the mean of {} step{}, rows {}, clock {}, power {}\n", result.title(), step.steps,
        step.steps == 1 ? "" : "s", count(step.rows), sensor(step.megahertz, " MHz"),
        sensor(step.watts, " W"));
  print("{:.3f} ms: ops {:.3f}, gaps {:.3f}, host {:.3f}\n\n", step.seconds * 1e3,
        step.total.seconds * 1e3, step.total.gap_seconds * 1e3, step.host_seconds() * 1e3);
  print_table(table, "<<<<>>>>>>>>>");
}

}  // namespace

std::string BenchCase::title() const {
  return fmt::format("{} {}, depth {}, lanes {}", kind_name(), length, depth, lanes);
}

void print_text(const BenchReport& report) {
  print_setup(report.setup);
  if (!report.schema_file.empty()) print("\nthe replies are held to {}\n", report.schema_file);
  print_steps(report);
  print_rounds(report);
  print_turns(report);
  for (const BenchResult& result : report.results) {
    if (result.profile) print_profile(result, report.limits);
  }
}

}  // namespace lockstep::cli
