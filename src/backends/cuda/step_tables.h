// The memory behind a DeviceStep.
#pragma once

#include <cstddef>

#include "backends/cuda/device_step.h"

namespace lockstep::cuda {

// Tables that lie one after another in a buffer. The pages come last, so that a single copy takes
// only those in use.
struct StepTables {
  StepCounts* counts;  // of the step, and then of its replies alone
  DeviceLane* lanes;
  DeviceRow* rows;
  Output* outputs;
  int32_t* rest;  // the pages; or in a derived step, which borrows those, the sources

  // Over a buffer of bytes(capacity, any).
  StepTables(const Capacity& capacity, std::byte* buffer);

  static size_t bytes(const Capacity& capacity, size_t rest);
};

// Fills in the tables, and returns how many pages they list.
int write_step(const Step& step, const StepTables& tables);

Prompts prompts_of(const Step& step);
// Of the step's first so many lanes.
StepBounds bounds_of(const Step& step, int lanes);

}  // namespace lockstep::cuda
