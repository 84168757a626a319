#include "backends/cuda/step_tables.h"

#include <algorithm>

namespace lockstep::cuda {
namespace {

struct Offsets {
  size_t lanes, rows, outputs, rest;

  explicit Offsets(const Capacity& capacity)
      : lanes(16),
        rows(lanes + StepBounds::of_lanes(capacity.slots) * sizeof(DeviceLane)),
        outputs(rows + StepBounds::of_rows(capacity.rows) * sizeof(DeviceRow)),
        rest(outputs + StepBounds::of_rows(capacity.outputs) * sizeof(Output)) {}
};

template <class T>
T* at(std::byte* buffer, size_t offset) {
  return reinterpret_cast<T*>(buffer + offset);
}

}  // namespace

StepTables::StepTables(const Capacity& capacity, std::byte* buffer)
    : counts(at<StepCounts>(buffer, 0)),
      lanes(at<DeviceLane>(buffer, Offsets(capacity).lanes)),
      rows(at<DeviceRow>(buffer, Offsets(capacity).rows)),
      outputs(at<Output>(buffer, Offsets(capacity).outputs)),
      rest(at<int32_t>(buffer, Offsets(capacity).rest)) {}

size_t StepTables::bytes(const Capacity& capacity, size_t rest) {
  return Offsets(capacity).rest + rest * sizeof(int32_t);
}

int write_step(const Step& step, const StepTables& tables) {
  const StepCounts counts{step.rows(), static_cast<int>(step.lanes.size()),
                          static_cast<int>(step.outputs.size())};
  *tables.counts = counts;
  std::ranges::copy(step.outputs, tables.outputs);
  int pages = 0;
  int outputs = 0;
  for (int index = 0; index < counts.lanes; ++index) {
    const Lane& lane = step.lanes[index];
    const int first_output = outputs;
    while (outputs < counts.outputs && step.outputs[outputs].row < lane.first_row + lane.rows) {
      ++outputs;
    }
    tables.lanes[index] = {.slot = lane.slot,
                           .position = lane.position,
                           .first_row = lane.first_row,
                           .rows = lane.rows,
                           .first_page = pages,
                           .first_output = first_output,
                           .outputs = outputs - first_output,
                           .accepted = lane.accepted,
                           .tree = lane.tree,
                           .next = lane.next,
                           .replying = lane.replying,
                           .looks_ahead = lane.looks_ahead};
    for (int i = 0; i < lane.rows; ++i) {
      const int row = lane.first_row + i;
      tables.rows[row] = {step.tokens[row], index, lane.position_of(i), pages};
    }
    const int end = lane.position + lane.rows + (lane.looks_ahead ? step.lookahead : 0);
    const int used = std::min<int>(lane.pages.size(), divide_up(end, kPageTokens));
    std::copy_n(lane.pages.begin(), used, tables.rest + pages);
    pages += used;
  }
  return pages;
}

StepBounds bounds_of(const Step& step) {
  const int lanes = static_cast<int>(step.lanes.size());
  StepBounds bounds{.rows = StepBounds::of_rows(step.rows()),
                    .lanes = StepBounds::of_lanes(lanes),
                    .outputs = StepBounds::of_rows(static_cast<int>(step.outputs.size())),
                    .single_rows = step.rows() == lanes,
                    .lookahead = step.lookahead};
  for (const Lane& lane : step.lanes) {
    bounds.drafts |= lane.accepted != 0 || (lane.replying && lane.rows > 1);
    bounds.branches |= leaves_trunk(lane.accepted) || lane.tree.trunk(lane.rows) < lane.rows;
    bounds.chunks |= !lane.replying && lane.rows > 1;
    bounds.lanes_ahead += lane.looks_ahead ? 1 : 0;
  }
  return bounds;
}

}  // namespace lockstep::cuda
