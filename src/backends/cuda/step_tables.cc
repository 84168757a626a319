#include "backends/cuda/step_tables.h"

#include <algorithm>

namespace lockstep::cuda {
namespace {

struct Offsets {
  size_t lanes, rows, outputs, rest;

  explicit Offsets(const Capacity& capacity)
      : lanes(32),
        rows(lanes + StepBounds::of_lanes(capacity.slots) * sizeof(DeviceLane)),
        outputs(rows + StepBounds::of_rows(capacity.rows) * sizeof(DeviceRow)),
        rest(outputs + StepBounds::of_rows(capacity.outputs) * sizeof(Output)) {}
};

template <class T>
T* at(std::byte* buffer, size_t offset) {
  return reinterpret_cast<T*>(buffer + offset);
}

StepCounts counts_of(const Step& step, int lanes) {
  if (lanes == 0) return {};
  const int rows = step.lanes[lanes - 1].first_row + step.lanes[lanes - 1].rows;
  const auto outputs = std::ranges::lower_bound(step.outputs, rows, {}, &Output::row);
  return {rows, lanes, static_cast<int>(outputs - step.outputs.begin())};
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
  const StepCounts counts = counts_of(step, static_cast<int>(step.lanes.size()));
  tables.counts[0] = counts;
  tables.counts[1] = counts_of(step, prompts_of(step).first_lane);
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

Prompts prompts_of(const Step& step) {
  const auto first = std::ranges::find(step.lanes, false, &Lane::replying);
  const int first_row = first == step.lanes.end() ? step.rows() : first->first_row;
  return {.lanes = {first, step.lanes.end()},
          .first_lane = static_cast<int>(first - step.lanes.begin()),
          .first_row = first_row,
          .rows = step.rows() - first_row};
}

StepBounds bounds_of(const Step& step, int lanes) {
  const StepCounts counts = counts_of(step, lanes);
  StepBounds bounds{.rows = StepBounds::of_rows(counts.rows),
                    .lanes = StepBounds::of_lanes(lanes),
                    .outputs = StepBounds::of_rows(counts.outputs),
                    .single_rows = counts.rows == lanes,
                    .masked = step.masks != nullptr,
                    .lookahead = step.lookahead};
  for (const Lane& lane : std::span(step.lanes).first(lanes)) {
    bounds.drafts |= lane.accepted != 0 || (lane.replying && lane.rows > 1);
    bounds.branches |= leaves_trunk(lane.accepted) || lane.tree.trunk(lane.rows) < lane.rows;
    bounds.prompts |= !lane.replying;
    bounds.lanes_ahead += lane.looks_ahead ? 1 : 0;
  }
  return bounds;
}

}  // namespace lockstep::cuda
