#pragma once

#include <cstddef>

#include "cli/workload.h"

namespace lockstep::cli {

// The bytes that a step cannot avoid moving.
class Traffic {
 public:
  Traffic(const Checkpoint& checkpoint, const Device& device, KvFormat kv);

  size_t per_step(const Sample& sample) const;

 private:
  Footprint footprint_;
  ExpertsShape experts_;
  size_t weights_ = 0;
  size_t routed_ = 0;  // of those
};

}  // namespace lockstep::cli
