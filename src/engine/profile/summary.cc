#include "engine/profile/summary.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "engine/profile/timeline.h"

namespace lockstep::profile {
namespace {

constexpr double kNanosecond = 1e-9;

void add(OpSummary& sum, const TimedOp& op) {
  ++sum.calls;
  sum.launches += op.launches;
  sum.seconds += kNanosecond * op.busy;
  sum.gap_seconds += kNanosecond * op.gaps;
  sum.bytes += op.work.bytes;
  sum.flops += op.work.flops;
}

void divide(OpSummary& sum, int steps) {
  for (double* figure :
       {&sum.calls, &sum.launches, &sum.seconds, &sum.gap_seconds, &sum.bytes, &sum.flops}) {
    *figure /= steps;
  }
}

std::optional<double> mean(std::span<const SensorReading> readings,
                           std::optional<double> Profiler::Sensors::* sensor) {
  double sum = 0;
  int count = 0;
  for (const SensorReading& reading : readings) {
    sum += (reading.*sensor).value_or(0);
    count += (reading.*sensor).has_value();
  }
  return count > 0 ? std::optional(sum / count) : std::nullopt;
}

}  // namespace

Summary summarize(const Timeline& timeline) {
  Summary summary{.steps = static_cast<int>(timeline.steps.size()),
                  .megahertz = mean(timeline.readings, &Profiler::Sensors::megahertz),
                  .watts = mean(timeline.readings, &Profiler::Sensors::watts)};
  if (summary.steps == 0) return summary;
  using Key = std::tuple<std::string_view, std::string_view, std::string_view>;
  std::map<Phase, std::map<Key, OpSummary>> phases;
  for (const TimedStep& step : timeline.steps) {
    summary.rows += step.rows;
    summary.seconds += kNanosecond * (step.end - step.start);
    for (const TimedOp& op : step.ops) {
      add(phases[op.phase][{op.site->op, op.site->shape, op.site->route}], op);
      add(summary.total, op);
    }
  }
  summary.rows /= summary.steps;
  summary.seconds /= summary.steps;
  divide(summary.total, summary.steps);
  for (auto& [phase, sums] : phases) {
    for (auto& [key, sum] : sums) {
      sum.phase = phase_name(phase);
      std::tie(sum.op, sum.shape, sum.route) = key;
      divide(sum, summary.steps);
      summary.ops.push_back(std::move(sum));
    }
    std::ranges::sort(std::span(summary.ops).last(sums.size()), std::greater(),
                      &OpSummary::seconds);
  }
  return summary;
}

}  // namespace lockstep::profile
