#pragma once

#include "backends/cuda/runtime.h"
#include "ops/step.h"

namespace lockstep::cuda::sampler {

// Brings a step's masks to the device.
class Masks {
 public:
  Masks(int outputs, int tokens);

  // Asks the step's source, and starts copying. The step before must have ended.
  void fetch(const Step& step);
  // On the device: for each output, its mask or null.
  const uint32_t* const* table() const { return table_.data(); }

 private:
  size_t words_;  // of a mask
  PinnedArray<uint32_t> staged_;
  DeviceArray<uint32_t> stored_;
  PinnedArray<const uint32_t*> staged_table_;
  DeviceArray<const uint32_t*> table_;
};

}  // namespace lockstep::cuda::sampler
