// The mean step of a timeline.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace lockstep::profile {

struct Timeline;

// The most that the device can do.
struct Limits {
  double bandwidth = 0;             // bytes a second
  std::optional<double> teraflops;  // if the user gave it
};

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
  std::optional<double> teraflops() const { return rate(flops / 1e12); }
  std::optional<double> bandwidth_share(const Limits& limits) const {
    return rate(bytes / limits.bandwidth);
  }
  std::optional<double> peak_share(const Limits& limits) const {
    return limits.teraflops ? rate(flops / 1e12 / *limits.teraflops) : std::nullopt;
  }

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
