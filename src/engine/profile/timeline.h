// When each op ran, from what the host asked for and the spans that the back end saw.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "engine/profile/work.h"
#include "ops/profiler.h"

namespace lockstep::profile {

struct OpCall {
  const Site* site = nullptr;
  int spans = 0;
};

// Times are as Profiler::now() counts.
struct NotedStep {
  int64_t start = 0;  // when the step before it ended, so that planning counts
  int64_t end = 0;
  StepSize size;
  std::shared_ptr<const std::vector<OpCall>> calls;
  bool wanted = true;
};

// A kernel may start early and wait for the one before it. Such time belongs to the earlier one, so
// the ops of a step do not overlap.
struct TimedOp {
  const Site* site = nullptr;
  Phase phase = Phase::kModel;
  Work work;
  int launches = 0;
  int64_t start = 0;  // these two are zero without spans
  int64_t end = 0;
  int64_t busy = 0;
  int64_t gaps = 0;  // before its spans, apart from the step's first
};

struct TimedStep {
  int64_t start = 0;
  int64_t end = 0;
  int rows = 0;
  std::vector<TimedOp> ops;
  std::vector<Profiler::Span> kernels;  // by their starts
};

struct SensorReading : Profiler::Sensors {
  int64_t time = 0;
};

// It refers to the back end that it was recorded on.
struct Timeline {
  std::vector<TimedStep> steps;
  std::vector<SensorReading> readings;
};

// The wanted steps. Spans start in the order of their launches, which is all that ties them to ops,
// so this fails unless they are exactly as many as the calls say.
std::vector<TimedStep> attribute(std::span<const NotedStep> steps,
                                 std::vector<Profiler::Span> spans);

}  // namespace lockstep::profile
