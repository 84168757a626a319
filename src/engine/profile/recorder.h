// Notes which ops each step of a Program calls, even when the back end replays it.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "engine/profile/timeline.h"

namespace lockstep::profile {

class Recorder {
 public:
  static constexpr int kMostSteps = 256;

  explicit Recorder(std::unique_ptr<Profiler> profiler) : profiler_(std::move(profiler)) {}

  const Site* keep(Site site) { return &sites_.emplace_back(std::move(site)); }

  // A step may run its pass once, twice or not at all.
  void begin_pass() { calls_.clear(); }
  void begin_op(const Site* site) {
    calls_.push_back({site});
    profiler_->begin_op();
  }
  void end_op() { calls_.back().spans = profiler_->end_op(); }
  void end_step(const Step& step, std::span<const Verdict> verdicts);

  // Of the steps that `work` runs, the first kMostSteps that have a row at or past `depth`.
  Timeline record(int depth, const std::function<void()>& work);

 private:
  struct Recording {
    int depth = 0;
    int wanted = 0;
    int64_t step_start = 0;
    std::vector<NotedStep> steps;
    std::vector<SensorReading> readings;
    std::vector<Profiler::Span> spans;
  };

  std::unique_ptr<Profiler> profiler_;
  std::deque<Site> sites_;
  std::vector<OpCall> calls_;
  std::map<int, std::shared_ptr<const std::vector<OpCall>>> passes_;  // by Profiler::pass_key()
  std::optional<Recording> recording_;
};

}  // namespace lockstep::profile
