// A distribution over the whole vocabulary in two bytes a token: each logit's gap below the
// largest, in steps of 1/2048 and up to 32. The rounding adds about 2e-8 to a divergence, and
// nothing to that of equal logits.
#pragma once

#include <cstdint>
#include <span>

#include "base/numbers.h"

namespace lockstep {

using Gap = uint16_t;

struct Prediction {
  Token likeliest = 0;
  double loss = 0;      // -ln of the probability of the token that followed; NaN if a logit is
  double log_mass = 0;  // ln of the sum of exp(-gap)
};

// Fills `gaps`, which is as long as `logits`.
Prediction predict(std::span<const float> logits, Token followed, std::span<Gap> gaps);

struct Distribution {
  std::span<const Gap> gaps;
  double log_mass = 0;
};

// The sum of p ln(p / q), in nats.
double kl_divergence(const Distribution& p, const Distribution& q);

}  // namespace lockstep
