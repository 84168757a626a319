// Random weights for the Gated DeltaNet op.
#pragma once

#include <cmath>

#include "ops/gated_delta.h"
#include "support/values.h"

namespace lockstep::testing::gated_delta {

constexpr int kSize = GatedDeltaShape::kHeadSize;
constexpr int kTaps = GatedDeltaShape::kConvTaps;

inline GatedDeltaSpec random_spec(Random& random, GatedDeltaShape shape) {
  GatedDeltaSpec spec{shape,
                      normal_values(random, shape.conv_channels() * kTaps, 0.5F),
                      normal_values(random, shape.value_heads, 1.5F, -3),
                      normal_values(random, shape.value_heads),
                      {normal_values(random, kSize, 0.2F, 1), 1e-6F}};
  for (float& decay : spec.decay) decay = -std::exp(decay);
  return spec;
}

}  // namespace lockstep::testing::gated_delta
