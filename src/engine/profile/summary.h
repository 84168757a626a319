// The mean step of a timeline.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace lockstep::profile {

struct Timeline;

// The calls, in a step, of the ops that agree in these four.
struct OpSummary {
  std::string phase;
  std::string op;
  std::string shape;
  std::string route;

  double calls = 0;
  double launches = 0;
  double seconds = 0;
  double gap_seconds = 0;
  double bytes = 0;
  double flops = 0;

  // Absent where nothing was counted.
  std::optional<double> bandwidth_share(double bandwidth) const { return rate(bytes / bandwidth); }
  std::optional<double> teraflops() const { return rate(flops / 1e12); }

 private:
  std::optional<double> rate(double amount) const {
    return amount > 0 && seconds > 0 ? std::optional(amount / seconds) : std::nullopt;
  }
};

struct Summary {
  // Before the step's first op and after its last.
  double host_seconds() const { return seconds - total.seconds - total.gap_seconds; }

  int steps = 0;
  double rows = 0;
  double seconds = 0;
  std::vector<OpSummary> ops;  // by their phases, and in each the slowest first
  OpSummary total;
  std::optional<double> megahertz;
  std::optional<double> watts;
};

Summary summarize(const Timeline& timeline);

}  // namespace lockstep::profile
