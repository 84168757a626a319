// Limits what a step reads of prompts, so that the replies beside them do not wait long. It changes
// only where prompts are cut, and so no token.
#pragma once

#include <limits>

#include "models/config.h"
#include "ops/step.h"

namespace lockstep {

// Work is counted in rows at position 0.
class Pacer {
 public:
  // Sets no limit.
  Pacer() = default;
  // For steps of about `seconds`; with zero there is no limit.
  Pacer(const ModelConfig& config, double seconds);

  double work(int position, int rows) const;
  // For the prompts of a step with replies.
  double allowance() const { return allowance_; }
  // The most of these rows whose work is within `allowance`.
  int rows_within(double allowance, int position, int rows) const;

  void note_step(const Step& step, double seconds);

 private:
  double seconds_ = 0;
  double work_per_key_ = 0;
  double most_keys_ = std::numeric_limits<double>::infinity();  // that a row sees
  double allowance_ = std::numeric_limits<double>::infinity();
};

}  // namespace lockstep
