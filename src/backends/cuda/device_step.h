// A step as kernels see it. Its tables are complete before its first kernel starts, and lie at the
// same addresses every time, so a graph replays over them and any kernel may read them without
// waiting for the one before. So is everything that earlier steps wrote, derived ones included.
#pragma once

#include <compare>
#include <cstdint>
#include <span>

#include "ops/step.h"

namespace lockstep::cuda {

struct DeviceLane {
  int slot, position, first_row, rows;
  int first_page;    // in DeviceStep::pages
  int first_output;  // in DeviceStep::outputs
  int outputs;
  RowSet accepted;
  Tree tree;
  Token next;
  bool replying, looks_ahead;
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
  const int* sources;  // of a derived step
};

// The lanes that follow a step's replies. A step that has any is never replayed, so grids and
// kernel arguments may depend on all of this.
struct Prompts {
  std::span<const Lane> lanes;  // on the host
  int first_lane = 0;
  int first_row = 0;
  int rows = 0;
};

// For a launch that is to leave a slot as a snapshot wants it: it takes one lane's first rows, and
// none of the others. By default it takes all.
struct LaneCut {
  int lane = -1;
  int rows = 0;

  constexpr int rows_of(int index, int all) const {
    return lane < 0 ? all : index == lane ? rows : 0;
  }
};

// Upper bounds on a step's counts. Steps with equal bounds share a graph, so grids and kernel
// arguments may depend on these and on nothing else of the step; blocks past the true counts do
// no work. The tables' entries past the true counts hold anything.
struct StepBounds {
  int rows = 0;              // 1, 2, 4, a multiple of 8 up to 128, or a multiple of 128
  int lanes = 0;             // a power of two
  int outputs = 0;           // zero, or as the rows
  bool single_rows = false;  // every lane has one row
  bool drafts = false;       // some lane has drafts, or names accepted ones
  bool branches = false;     // and some of those lie off the trunk
  bool prompts = false;      // some lane is not replying; never in a derived step
  bool masked = false;       // it has a MaskSource; never in a derived step
  int lookahead = 0;         // exactly; in a derived step too
  int lanes_ahead = 0;       // exactly

  static constexpr int of_rows(int rows) {
    if (rows <= 4) return rows == 3 ? 4 : rows;
    return round_up(rows, rows <= 128 ? 8 : 128);
  }
  static constexpr int of_lanes(int lanes) { return std::bit_ceil<unsigned>(lanes); }

  friend auto operator<=>(const StepBounds&, const StepBounds&) = default;
};

}  // namespace lockstep::cuda
