// Which block does what on the split route. No result depends on it.
#pragma once

#include "backends/cuda/attention/segments.cuh"
#include "backends/cuda/device_step.h"

namespace lockstep::cuda::attention {

// A tile is those rows of a lane that lie in one aligned run of positions, and so end in one page.
// Its segments are dealt in turn to `shares` blocks.
struct Work {
  int first_row = 0;
  int rows = 0;  // zero for a block with nothing to do
  int position = 0;
  int first_page = 0;  // in DeviceStep::pages
  int share = 0;
  int shares = 0;

  __device__ int last_position() const { return position + rows - 1; }
  __device__ int last_page() const { return position / kPageTokens; }
};

// Gives each tile one block and, with `split`, the other blocks in proportion to the tiles' keys.
// There must be a block for each tile.
template <int kTileRows>
__device__ Work find_work(const DeviceStep& step, int block, int blocks, bool split) {
  static_assert(kPageTokens % kTileRows == 0);
  const auto tiles_of = [](const DeviceLane& lane) {
    return divide_up(lane.position % kTileRows + lane.rows, kTileRows);
  };
  const auto pages_of = [](const DeviceLane& lane) {
    return divide_up(lane.position + lane.rows, kPageTokens);
  };
  const int lanes = step.counts->lanes;
  int spare = split ? blocks : 0;
  int pages = 0;
  for (int i = 0; split && i < lanes; ++i) {
    spare -= tiles_of(step.lanes[i]);
    pages += tiles_of(step.lanes[i]) * pages_of(step.lanes[i]);
  }
  for (int i = 0; i < lanes; ++i) {
    const DeviceLane lane = step.lanes[i];
    const int shares = split ? 1 + pages_of(lane) * spare / pages : 1;
    if (block >= tiles_of(lane) * shares) {
      block -= tiles_of(lane) * shares;
      continue;
    }
    const int start = (lane.position / kTileRows + block / shares) * kTileRows;
    const int position = max(start, lane.position);
    if (block % shares >= segments_through(position)) break;
    return {.first_row = lane.first_row + position - lane.position,
            .rows = min(start + kTileRows, lane.position + lane.rows) - position,
            .position = position,
            .first_page = lane.first_page,
            .share = block % shares,
            .shares = shares};
  }
  return {};
}

// A place in a block's run through the pages of its segments. It may go on past the last page.
struct Cursor {
  int segment;
  int page;
  int end;  // of the segment, or of the sequence

  __device__ static Cursor at(int segment, const Work& work) {
    const int segments = segments_through(work.position);
    if (segment >= segments) return {segments, 0, 0};
    return {segment, first_page_of(segment), min(first_page_of(segment + 1), work.last_page() + 1)};
  }

  __device__ bool valid() const { return page < end; }
  __device__ bool ends_segment() const { return page + 1 >= end; }
  __device__ Cursor next(const Work& work) const {
    return ends_segment() ? at(segment + work.shares, work) : Cursor{segment, page + 1, end};
  }
};

}  // namespace lockstep::cuda::attention
