// Random weights for the hyper-connection.
#pragma once

#include "ops/hyper_connection.h"
#include "support/values.h"

namespace lockstep::testing {

// The gains undo the divisions by the count, so that every sigmoid is met away from its middle.
inline HyperConnectionSpec random_hyper_connection(Random& random, StreamShape shape, DType type,
                                                   std::optional<DType> inject) {
  const float gain = static_cast<float>(shape.count);
  HyperConnectionSpec spec{shape,
                           {normal_values(random, shape.values(), gain / 4, gain), 1e-6F},
                           random_tensor(random, type, shape.rank, shape.values()),
                           random_tensor(random, type, shape.values(), shape.rank)};
  if (inject) spec.inject = random_tensor(random, *inject, shape.count, shape.values());
  return spec;
}

}  // namespace lockstep::testing
