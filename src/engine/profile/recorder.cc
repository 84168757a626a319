#include "engine/profile/recorder.h"

#include <algorithm>
#include <utility>

namespace lockstep::profile {
namespace {

constexpr int64_t kNanosecondsBetweenReadings = 100'000'000;

}  // namespace

void Recorder::end_step(const Step& step, std::span<const Verdict> verdicts) {
  const int64_t end = Profiler::now();
  auto& calls = passes_[profiler_->pass_key()];
  if (!calls_.empty()) calls = std::make_shared<const std::vector<OpCall>>(calls_);
  calls_.clear();
  if (!recording_ || recording_->wanted == kMostSteps) return;

  Recording& noted = *recording_;
  const bool wanted = std::ranges::any_of(
      step.lanes, [&](const Lane& lane) { return lane.position + lane.rows > noted.depth; });
  noted.steps.push_back({noted.step_start, end, StepSize::of(step, verdicts), calls, wanted});
  if (wanted) {
    if (noted.readings.empty() || end - noted.readings.back().time >= kNanosecondsBetweenReadings) {
      noted.readings.push_back({profiler_->read_sensors(), end});
    }
    if (++noted.wanted == kMostSteps) noted.spans = profiler_->stop();
  }
  noted.step_start = Profiler::now();
}

Timeline Recorder::record(int depth, const std::function<void()>& work) {
  profiler_->start();
  recording_ = {.depth = depth, .step_start = Profiler::now()};
  work();
  Recording noted = *std::exchange(recording_, std::nullopt);
  if (noted.wanted < kMostSteps) noted.spans = profiler_->stop();
  return {attribute(noted.steps, std::move(noted.spans)), std::move(noted.readings)};
}

}  // namespace lockstep::profile
