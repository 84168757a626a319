#include "engine/speculation/costs.h"

#include <algorithm>
#include <cmath>

#include "engine/speculation/guesser.h"

namespace lockstep {
namespace {

constexpr double kRate = 0.25;
constexpr double kStepsToForget = 128;
// A sample counts as at most so much above the estimate, times the rate: a short stall of the
// machine must not pass for the cost of a size.
constexpr double kMostRise = 0.4;
// Also the share of all time that is lost to trying one size again and again.
constexpr double kHopePerStep = 0.0005;
// What a row is taken to add beyond the largest size that is known.
constexpr double kSharePerRow = 0.005;

struct Point {
  int rows = 0;
  double seconds = 0;
};

}  // namespace

void Costs::Timing::note(double sample, int64_t step) {
  // A coarse clock may read zero.
  const double quicker = std::max(std::min(sample, last_sample), 1e-9);
  if (known()) {
    const double rate = std::min(1.0, kRate + (step - last_step) / kStepsToForget);
    seconds += rate * std::min(quicker - seconds, kMostRise * rate * seconds);
  } else {
    seconds = quicker;
  }
  samples = std::min(samples + 1, 2);
  last_sample = sample;
  last_step = step;
}

double Costs::Timing::hoped(int64_t step) const {
  return seconds / (1 + kHopePerStep * (step - last_step));
}

int Costs::size_of(int lanes, int drafts) {
  if (drafts < kRowGroup) return drafts;
  return kRowGroup + divide_up(lanes + drafts, kRowGroup) - divide_up(lanes + kRowGroup, kRowGroup);
}

int Costs::rows_of(int lanes, int size) {
  if (size < kRowGroup) return lanes + size;
  return round_up(lanes + kRowGroup, kRowGroup) + (size - kRowGroup) * kRowGroup;
}

void Costs::note_verify(int lanes, int drafts, double seconds) {
  auto& timings = by_lanes_[lanes].verify;
  Timing& timing = timings[size_of(lanes, drafts)];
  const bool repeated = timing.known() && lanes == last_lanes_ && drafts == last_drafts_;
  const double before = timing.seconds;
  timing.note(seconds, ++steps_);
  if (repeated) {
    // The size is the same, so it is the load that has changed, as when contexts grow.
    for (Timing& other : timings) {
      if (&other != &timing) other.seconds *= timing.seconds / before;
    }
  }
  last_lanes_ = lanes;
  last_drafts_ = drafts;
}

void Costs::note_draft(int lanes, int lookahead, double seconds) {
  by_lanes_[lanes].draft[lookahead].note(seconds, steps_);
}

Costs::Curve Costs::verify(int lanes, Mood mood) const {
  // The origin makes sizes below the smallest known one cost in proportion to their rows.
  Few<Point, kSizes + 1> known;
  known.push_back({});
  for (int size = 0; size < kSizes; ++size) {
    const Timing& timing = by_lanes_[lanes].verify[size];
    if (!timing.known()) continue;
    // Hope never makes a size cheaper than a smaller one.
    const double hoped =
        std::max(timing.hoped(steps_), std::min(timing.seconds, known[known.size() - 1].seconds));
    known.push_back(
        {rows_of(lanes, size), mood == Mood::kSober && size > 0 ? timing.seconds : hoped});
  }
  if (known.size() == 1) known.push_back({lanes, 1});

  Curve curve{};
  const Point* above = known.begin();
  for (int drafts = 0; lanes + drafts <= kMostReplyRows; ++drafts) {
    const int rows = rows_of(lanes, size_of(lanes, drafts));
    while (above != known.end() && above->rows < rows) ++above;
    const Point& below = above[-1];
    const double past = rows - below.rows;
    curve[drafts] = above == known.end() ? below.seconds * (1 + kSharePerRow * past)
                                         : std::lerp(below.seconds, above->seconds,
                                                     past / (above->rows - below.rows));
  }
  return curve;
}

double Costs::draft(int lanes, int lookahead) const {
  const auto& timings = by_lanes_[lanes].draft;
  if (timings[lookahead].known()) return timings[lookahead].hoped(steps_);
  // In proportion to the next longer lookahead that is known, or else as the longest.
  double seconds = 0;
  for (int other = 1; other <= kMaxDrafts; ++other) {
    if (!timings[other].known()) continue;
    seconds = timings[other].hoped(steps_);
    if (other > lookahead) return seconds * lookahead / other;
  }
  return seconds;
}

}  // namespace lockstep
