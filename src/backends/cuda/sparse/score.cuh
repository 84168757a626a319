// One block that scores on tensor cores: the rows of one lane in one tile of queries, over a share
// of the lane's pages. A page's 16 pooled keys are an A operand, and a head of eight rows is a B
// operand. The slot's log is one more page, so a block that a draft ends gets the same bits there.
#pragma once

#include "backends/cuda/overlap.cuh"
#include "backends/cuda/sparse/index.cuh"
#include "backends/cuda/sparse/page.cuh"

namespace lockstep::cuda::attention {

class Scorer {
  static constexpr int kPanels = kIndexTileRows / 8;
  static constexpr int kMostGroups = kMaxHeadSize / kKvGroup;

 public:
  // For the rows from `first` on.
  __device__ Scorer(const IndexView& index, const Scores& scores, int first)
      : index_(index),
        scores_(scores),
        lane_(index.step.lanes[index.step.rows[first].lane]),
        first_(first),
        end_(min(min(scores.end_row, lane_.first_row + lane_.rows), tile() + kIndexTileRows)) {
#pragma unroll
    for (int column = 0; column < 2 * kPanels; ++column) {
      const int row = row_of(column);
      if (row < first_ || row >= end_ || !index.sight(row).drops()) continue;
      logged_[column] = off_trunk(logged_path(lane_, row - lane_.first_row));
      in_pages_[column] =
          (index.step.rows[row].position + 1 - __popc(logged_[column])) / kIndexBlock;
    }
  }

  // Waits for the previous kernel. `queries` is shared memory for a tile.
  __device__ void run(int share, int shares, uint4* queries) const {
    int blocks = 0;
    int logs = 0;
#pragma unroll
    for (int column = 0; column < 2 * kPanels; ++column) {
      blocks = max(blocks, in_pages_[column]);
      if (logged_[column] != 0) logs = 1;
    }
    const int pages = divide_up(largest_in_quad(blocks), kPageBlocks);
    const int visits = pages + largest_in_quad(logs);
    await_previous_kernel();
    if (share * kWarps >= visits) return;
    const auto* tile = reinterpret_cast<const uint4*>(index_.tile_of(first_));
    for (int i = threadIdx.x; i < kIndexTileRows * index_.shape.output_width() / 8;
         i += blockDim.x) {
      start_copy(shared_address(queries + i), tile + i);
    }
    commit_copies();
    await_copies<0>();
    __syncthreads();
    for (int page = share * kWarps + warp_index(); page < visits; page += shares * kWarps) {
      visit(page, page == pages, queries);
    }
  }

 private:
  // A quad has every column.
  __device__ static int largest_in_quad(int value) {
    value = max(value, __shfl_xor_sync(kWholeWarp, value, 1));
    return max(value, __shfl_xor_sync(kWholeWarp, value, 2));
  }

  __device__ int tile() const { return first_ - first_ % kIndexTileRows; }
  // Of this lane's columns, two in each panel.
  __device__ int row_of(int column) const {
    return tile() + column / 2 * 8 + lane_index() % 4 * 2 + column % 2;
  }

  __device__ void visit(int page, bool log, const uint4* queries) const {
    const int groups = index_.shape.head_size / kKvGroup;
    std::byte* data = log ? index_.log(lane_.slot, 0) : index_.page(lane_.first_page + page, 0);
    const auto piece = [&](int key, int group) {
      const half* pooled = index_.pooled({data, log ? key : (key + 1) * kIndexBlock - 1});
      return reinterpret_cast<const uint4*>(pooled)[4 * group + lane_index() % 4];
    };
    const int quad = lane_index() / 4;
    Strip<KvFormat::kF16> strips[kMostGroups] = {};
#pragma unroll
    for (int group = 0; group < kMostGroups; ++group) {
      if (group < groups) strips[group] = strip_of(piece(quad, group), piece(quad + 8, group));
    }
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (tile() + 8 * panel >= end_ || tile() + 8 * (panel + 1) <= first_) continue;
      float sums[4] = {};
      for (int head = 0; head < index_.shape.query_heads; ++head) {
        float dots[4] = {};
#pragma unroll
        for (int group = 0; group < kMostGroups; ++group) {
          if (group >= groups) continue;
          multiply(dots, strips[group],
                   queries[((head * groups + group) * kPanels + panel) * kWarpSize + lane_index()]);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i] += fmaxf(dots[i], 0);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        report(2 * panel + i % 2, page, log, i / 2 * 8 + quad, sums[i]);
      }
    }
  }

  __device__ void report(int column, int page, bool log, int key, float score) const {
    int block = page * kPageBlocks + key;
    if (log) {
      if ((logged_[column] >> key & 1) == 0) return;
      const int position = index_.step.rows[lane_.first_row + key].position;
      if (!ends_block(position)) return;
      block = position / kIndexBlock;
    } else if (block >= in_pages_[column]) {
      return;
    }
    scores_.row(row_of(column))[block] = score;
  }

  const IndexView& index_;
  const Scores& scores_;
  const DeviceLane& lane_;
  int first_;
  int end_;
  // Both are zero for a column that needs no scores.
  int in_pages_[2 * kPanels] = {};  // blocks
  RowSet logged_[2 * kPanels] = {};
};

}  // namespace lockstep::cuda::attention
