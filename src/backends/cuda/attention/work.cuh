// Which block does what on the split route. No result depends on it.
#pragma once

#include "backends/cuda/attention/page.cuh"
#include "backends/cuda/attention/segments.cuh"

namespace lockstep::cuda::attention {

// The most slots that a spare block adds to the partials of each row of its tile.
inline constexpr int kSlotsPerSpare = 16;

// Query heads that share a pass over the keys: all those of a KV head or, if a tile cannot hold so
// many, one of several parts. The last part may have fewer.
struct Teams {
  int per_kv_head;
  int heads;  // in each
};

// A tile is some consecutive rows of a lane. Each has a block, and the spare blocks go to the tiles
// in proportion to their keys. All counts are for one team.
struct Division {
  int tile_rows;
  int blocks;       // to aim for
  int least_spare;  // even if the tiles take all of those
};

struct Work {
  int lane = 0;
  int first_row = 0;      // in the step
  int rows = 0;           // zero for a block with nothing to do
  int last_position = 0;  // of the keys that they meet
  int first_page = 0;     // in DeviceStep::pages
  // The block's segments.
  int first_segment = 0;
  int end_segment = 0;
  int stride = 0;
  RowSlots slots;  // of the first row
  int row_slots = 0;

  __device__ int last_page() const { return last_position / kPageTokens; }
};

// What each tile of a lane gets. With `kFolds`, its first block folds the leading segments, which
// are short and many, into one slot. So the slots grow with the blocks and not with the context.
template <bool kFolds>
struct Allotment {
  int tiles = 0;
  int pages = 0;
  int rows = 0;
  int shares = 0;  // blocks
  int folded = 1;  // segments
  int slots = 0;   // for a row

  __device__ Allotment(const DeviceStep& step, int lane, int tile_rows) {
    if (lane >= step.counts->lanes) return;
    rows = step.lanes[lane].rows;
    tiles = kFolds ? divide_up(rows, tile_rows) : 1;
    pages = divide_up(step.lanes[lane].position + rows, kPageTokens);
  }

  __device__ void share_out(int spare, int all_pages) {
    if (rows == 0) return;
    const int segments = segment_of(pages - 1) + 1;
    shares = min(1 + pages * spare / all_pages, segments);
    if constexpr (kFolds) {
      folded = max(max(segment_of(pages / shares), 1), segments - kSlotsPerSpare * (shares - 1));
      slots = 1 + segments - folded;
    }
  }
};

// The sum over this lane of the warp and those before it.
__device__ inline int running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int before = __shfl_up_sync(kWholeWarp, value, distance);
    if (lane_index() >= distance) value += before;
  }
  return value;
}

// The work of a lane's `block`th block. Its slots count from the lane's first.
template <bool kFolds>
__device__ Work work_in_lane(const LayerView& layer, int index, int tile_rows, int block,
                             int shares, int folded) {
  const DeviceStep& step = layer.step;
  const DeviceLane& lane = step.lanes[index];
  const int share = kFolds ? block % shares : block;
  const int before = kFolds ? block / shares * tile_rows : 0;
  Work work{.lane = index,
            .first_row = lane.first_row + before,
            .rows = kFolds ? min(tile_rows, lane.rows - before) : 1,
            .last_position = lane.position,
            .first_page = lane.first_page,
            .first_segment = share,
            .stride = kFolds ? 1 : shares};
  if constexpr (kFolds) {
    const int row = work.first_row + min(lane_index(), work.rows - 1);
    work.last_position = __reduce_max_sync(kWholeWarp, horizon(step, row, layer.shape.causal));
  }
  work.end_segment = segments_through(work.last_position);
  if (kFolds && share == 0) {
    work.end_segment = min(work.end_segment, folded);
  } else if (kFolds) {
    // The other blocks cut the remaining pages evenly. Each takes the segments that begin in its
    // piece.
    const int first_page = first_page_of(folded);
    const int pages = max(work.last_page() + 1 - first_page, 0);
    const auto cut = [&](int piece) {
      return segment_of(first_page + pages * piece / (shares - 1) - 1) + 1;
    };
    work.first_segment = cut(share - 1);
    work.end_segment = cut(share);
  }
  if (work.first_segment >= work.end_segment) work.rows = 0;
  return work;
}

// Whole warps call this, and each thread looks at one of the step's lanes. The blocks that have
// work come first. Without `kFolds`, every lane must have one row, and the slots are left out.
template <bool kFolds>
__device__ Work find_work(const LayerView& layer, const Division& division, int block) {
  const DeviceStep& step = layer.step;
  const int lanes = step.counts->lanes;
  int tiles = 0;
  int pages = 0;
  for (int first = 0; first < lanes; first += kWarpSize) {
    const Allotment<kFolds> own(step, first + lane_index(), division.tile_rows);
    tiles += __reduce_add_sync(kWholeWarp, own.tiles);
    pages += __reduce_add_sync(kWholeWarp, own.tiles * own.pages);
  }
  const int spare = max(division.blocks - tiles, division.least_spare);
  int first_slot = 0;
  for (int first = 0; first < lanes; first += kWarpSize) {
    Allotment<kFolds> own(step, first + lane_index(), division.tile_rows);
    own.share_out(spare, pages);
    const int blocks = own.tiles * own.shares;
    const bool passed = running_sum(blocks) <= block;
    const int owner = __reduce_add_sync(kWholeWarp, passed ? 1 : 0);
    block -= __reduce_add_sync(kWholeWarp, passed ? blocks : 0);
    if (kFolds) first_slot += __reduce_add_sync(kWholeWarp, passed ? own.rows * own.slots : 0);
    if (owner == kWarpSize) continue;

    // Unlike a shuffle's, a reduction's result can stay in the warp's uniform registers.
    const auto of_owner = [&](int value) {
      return __reduce_add_sync(kWholeWarp, lane_index() == owner ? value : 0);
    };
    const int folded = kFolds ? of_owner(own.folded) : 1;
    Work work = work_in_lane<kFolds>(layer, first + owner, division.tile_rows, block,
                                     of_owner(own.shares), folded);
    if constexpr (kFolds) {
      work.row_slots = of_owner(own.slots);
      const int before = work.first_row - step.lanes[work.lane].first_row;
      work.slots = {first_slot + before * work.row_slots, folded};
    }
    return work;
  }
  return {};
}

// A place in a block's run through the pages of its segments. It may go on past the last page.
struct Cursor {
  int segment;
  int page;
  int end;  // of the segment, or of the sequence

  __device__ static Cursor at(int segment, const Work& work) {
    if (segment >= work.end_segment) return {work.end_segment, 0, 0};
    return {segment, first_page_of(segment), min(first_page_of(segment + 1), work.last_page() + 1)};
  }

  __device__ bool valid() const { return page < end; }
  __device__ bool ends_segment() const { return page + 1 >= end; }
  __device__ Cursor next(const Work& work) const {
    return ends_segment() ? at(segment + work.stride, work) : Cursor{segment, page + 1, end};
  }
};

// One pass over a page, for some rows of a tile. The others are wholly masked, which leaves their
// sums as they are.
struct Visit {
  int last_position;   // of those rows
  RowSet path = 0;     // that they lie on, if it must be laid over the page
  RowSet skipped = 0;  // the other rows, counted in the lane
  bool ends_page = true;
};

// A tile with rows off the trunk visits each page that its tree touches once for each branch.
class Branches {
 public:
  __device__ Branches(const DeviceLane& lane, const Work& work)
      : tree_(lane.tree), root_position_(lane.position) {
    const int first = work.first_row - lane.first_row;
    if (first + work.rows > tree_.trunk(lane.rows)) rows_ = ((RowSet{1} << work.rows) - 1) << first;
  }

  __device__ Visit next_visit(int page, const Work& work) {
    if (rows_ == 0 || page < (root_position_ + 1) / kPageTokens) return {work.last_position};
    if (waiting_ == 0) waiting_ = rows_;
    const RowSet path = tree_.path(31 - __clz(waiting_));
    const RowSet served = waiting_ & (path | 1);
    waiting_ &= ~served;
    return {root_position_ + __popc(path), path, ~served, waiting_ == 0};
  }

  // Calls lay(token, row) for the logged rows that a visit meets in a page.
  template <class Lay>
  __device__ void for_each_logged(const Visit& visit, int page, const Lay& lay) const {
    for (RowSet rows = off_trunk(visit.path); rows != 0; rows &= rows - 1) {
      const int row = __ffs(rows) - 1;
      const int position = root_position_ + depth_on(visit.path, row);
      if (position / kPageTokens == page) lay(position % kPageTokens, row);
    }
  }

 private:
  Tree tree_;
  int root_position_;
  RowSet rows_ = 0;     // the tile's, unless all are on the trunk
  RowSet waiting_ = 0;  // for a visit to the current page
};

}  // namespace lockstep::cuda::attention
