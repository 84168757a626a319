#include "base/units.h"
#include "cli/reports.h"
#include "cli/terminal.h"

namespace lockstep::cli {
namespace {

using Table = std::vector<std::vector<std::string>>;

std::string milliseconds(double seconds) { return fmt::format("{:.3f}", seconds * 1000); }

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
  print("\nshare is of the memory bandwidth, measured as {:.1f} GB/s\n\n", report.bandwidth / 1e9);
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

}  // namespace

void print_text(const BenchReport& report) {
  print_setup(report.setup);
  if (!report.schema_file.empty()) print("\nthe replies are held to {}\n", report.schema_file);
  print_steps(report);
  print_rounds(report);
  print_turns(report);
}

}  // namespace lockstep::cli
