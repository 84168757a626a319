// What rounds of each size cost at the present load, learnt from those that ran.
//
// Where it does not know, it errs low: for a size that has not run, and more and more for one that
// has not run lately. So a size that may pay is tried, and a wrong measurement does not last.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "ops/tree.h"

namespace lockstep {

// The most rows of replies in a step whose widths the engine chooses.
inline constexpr int kMostReplyRows = 128;

class Costs {
 public:
  // Seconds, by the number of drafts in the step.
  using Curve = std::array<double, kMostReplyRows>;

  explicit Costs(int most_lanes) : by_lanes_(most_lanes + 1) {}

  // Each step without a prompt's chunk. Its lanes and drafts are at most kMostReplyRows together.
  void note_verify(int lanes, int drafts, double seconds);
  void note_draft(int lanes, int lookahead, double seconds);

  // Hope is for a choice that runs the size at once, and so puts it to the test. A step without
  // drafts always has it: to choose no lookahead is to run one.
  enum class Mood { kSober, kHopeful };
  Curve verify(int lanes, Mood mood) const;
  double draft(int lanes, int lookahead) const;

 private:
  // Each number of drafts below it is a size of its own. From there on, sizes are multiples of it.
  static constexpr int kRowGroup = 8;
  static constexpr int kSizes = kRowGroup + kMostReplyRows / kRowGroup;

  struct Timing {
    double seconds = 0;
    double last_sample = 0;
    int samples = 0;
    int64_t last_step = 0;

    // A size's first run is slow, since it loads kernels and touches memory, and other programs
    // slow any run. So what counts is the quicker of two in a row.
    bool known() const { return samples > 1; }
    void note(double sample, int64_t step);
    double hoped(int64_t step) const;
  };

  struct Load {
    std::array<Timing, kSizes> verify;
    std::array<Timing, kMaxDrafts + 1> draft;  // by lookahead
  };

  static int size_of(int lanes, int drafts);
  static int rows_of(int lanes, int size);

  std::vector<Load> by_lanes_;
  int64_t steps_ = 0;
  int last_lanes_ = 0;
  int last_drafts_ = 0;
};

}  // namespace lockstep
