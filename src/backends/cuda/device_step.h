// A step as kernels see it. It is copied to the device before the step's first kernel starts, and
// lies at the same addresses every time, so a graph replays over it and any kernel may read it
// without waiting for the one before.
#pragma once

#include <compare>
#include <cstdint>

#include "ops/step.h"

namespace lockstep::cuda {

struct DeviceLane {
  int slot, position, first_row, rows;
  int first_page;  // in DeviceStep::pages
};

struct DeviceRow {
  Token token;
  int lane, position;
  int first_page;  // its lane's
};

struct StepCounts {
  int rows, lanes, outputs;
};

struct DeviceStep {
  const StepCounts* counts;
  const DeviceRow* rows;
  const DeviceLane* lanes;
  const Output* outputs;
  const int32_t* pages;
};

// Upper bounds on a step's counts. Steps with equal bounds share a graph, so grids and kernel
// arguments may depend on these and on nothing else of the step; blocks past the true counts do
// no work. The tables' entries past the true counts hold anything.
struct StepBounds {
  int rows = 0;              // a power of two from 1 to 128, or a multiple of 128
  int lanes = 0;             // a power of two
  int outputs = 0;           // zero, or as the rows
  bool single_rows = false;  // every lane has one row

  friend auto operator<=>(const StepBounds&, const StepBounds&) = default;
};

}  // namespace lockstep::cuda
