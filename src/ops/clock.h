#pragma once

#include "ops/op.h"

namespace lockstep {

// Times the parts of a pass where they run.
class Clock : public Op {
 public:
  static constexpr int kMarks = 4;

  // Notes when the ops before it have ended.
  virtual void mark(int index) = 0;
  // Between two marks of the step that ran last.
  virtual double seconds(int from, int to) const = 0;
};

}  // namespace lockstep
