#pragma once

#include "backends/cuda/runtime.h"
#include "ops/step.h"

namespace lockstep::cuda::sampler {

struct OutputMask {
  const uint32_t* words = nullptr;  // on the device; null if the output is free
};

// Brings a step's masks to the device.
class Masks {
 public:
  Masks(int outputs, int tokens);

  // Asks the step's source, and starts copying. The step before must have ended.
  void fetch(const Step& step);
  // On the device: one for each output.
  const OutputMask* table() const { return table_.data(); }

 private:
  size_t words_;  // of a mask
  PinnedArray<uint32_t> staged_;
  DeviceArray<uint32_t> stored_;
  PinnedArray<OutputMask> staged_table_;
  DeviceArray<OutputMask> table_;
};

}  // namespace lockstep::cuda::sampler
