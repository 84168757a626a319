// The indexer's pages and queries, which both routes fill alike. Nothing here knows a warp's size.
#pragma once

#include "backends/cuda/attention/portable.cuh"
#include "ops/indexer.h"

namespace lockstep::cuda::attention {

// The step's rows whose index queries lie together. They begin at a multiple of this.
inline constexpr int kIndexTileRows = 16;

// An indexer is laid out as a layer with one KV head, whose keys are c and whose pages are its own.
// They hold c as [token][index], and then B as [block][index].
struct IndexView : LayerView {
  half* queries;  // [row / 16][head][index / 32][row % 16][index % 32]
  int* picks;     // [row][shape.indexer.blocks], of the rows that drop any

  __device__ half* raw(const Place& place) const {
    return reinterpret_cast<half*>(place.page) + place.token * shape.head_size;
  }
  // Of the block that ends at a place. The tokens that end a page's blocks get a slot each, and so
  // do the rows of a log.
  __device__ half* pooled(const Place& end) const {
    return raw({end.page, kPageTokens + (end.token + end.token / kPageBlocks) % kPageBlocks});
  }
  __device__ half* tile_of(int row) const {
    return queries + size_t(row / kIndexTileRows) * kIndexTileRows * shape.output_width();
  }
  __device__ half& turned_query(int row, int head, int index) const {
    const int group = (head * shape.head_size + index) / kKvGroup;
    return tile_of(
        row)[(group * kIndexTileRows + row % kIndexTileRows) * kKvGroup + index % kKvGroup];
  }
  __device__ Sight sight(int row) const { return {shape.indexer, step.rows[row].position}; }
  __device__ int* picks_of(int row) const { return picks + size_t(row) * shape.indexer.blocks; }
};

// The scores of some rows. Only those that drop blocks have any.
struct Scores {
  float* data;
  int stride;  // whole pages of blocks
  int first_row;
  int end_row;

  __device__ float* row(int index) const { return data + size_t(index - first_row) * stride; }
};

// Keeps the c of a lane's row, and the B of a block that it ends.
__device__ inline void store_index_key(const IndexView& index, const DeviceLane& lane, int own,
                                       float* mean, float* head) {
  const int i = threadIdx.x;
  const int size = index.shape.head_size;
  const int position = index.step.rows[lane.first_row + own].position;
  const Place place = index.destination(lane, own, 0);
  const auto given = [&](int of) { return clamped_half(index.key(lane.first_row + of, 0)[i]); };
  if (i < size) index.raw(place)[i] = given(own);
  if (!ends_block(position)) return;
  if (i < size) {
    // Other blocks are storing this step's rows, so those come from the input.
    const bool logged = logged_path(lane, own) != 0;
    float sum = 0;
    for (int back = 0, of = own; back < kIndexBlock; ++back) {
      sum += __half2float(
          of >= 0 ? given(of) : index.raw(index.cached(lane.first_page, position - back, 0))[i]);
      of = logged && of > 0 ? lane.tree.parent(of) : of - 1;
    }
    mean[i] = sum / kIndexBlock;
  }
  __syncthreads();
  prepare_head(index.key_transform, mean, size, position + 1 - kIndexBlock, head);
  if (i < size) index.pooled(place)[i] = clamped_half(head[i]);
}

// The whole block calls this, with a thread at least for each value of a head. Part 0 is the row's
// key, and the others are its queries.
__device__ inline void prepare_index(const IndexView& index, int row, int part) {
  __shared__ float mean[kMaxHeadSize];
  __shared__ float head[kMaxHeadSize];
  const int i = threadIdx.x;
  const int size = index.shape.head_size;
  if (part > 0) {
    if (!index.sight(row).drops()) return;
    prepare_head(index.query_transform, index.query(row, part - 1), size,
                 index.step.rows[row].position, head);
    if (i < size) index.turned_query(row, part - 1, i) = clamped_half(head[i]);
    return;
  }
  // A new B may need any of the accepted rows in the log. So if there are some, one block takes
  // the whole lane, and each thread reads only what it has written.
  const DeviceLane lane = index.step.lanes[index.step.rows[row].lane];
  const int first = row - lane.first_row;
  const bool commits = leaves_trunk(lane.accepted);
  if (commits && first > 0) return;
  for (int own = 0; commits && own < lane.rows && i < size; ++own) {
    index.commit(lane, own, 0, [&](const Place& from, const Place& to) {
      index.raw(to)[i] = index.raw(from)[i];
      if (ends_block(to.token)) index.pooled(to)[i] = index.pooled(from)[i];
    });
  }
  for (int own = first; own < (commits ? lane.rows : first + 1); ++own) {
    store_index_key(index, lane, own, mean, head);
  }
}

}  // namespace lockstep::cuda::attention
