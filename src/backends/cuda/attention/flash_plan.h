// How the flash route divides a step's prompts. The constexpr parts are for kernels too.
//
//   octet     one query head of eight rows, from a multiple of eight in the step. A KV head's
//   octets
//             are numbered by their rows first, and then by their heads
//   tile      consecutive octets of one lane and KV head, which share a pass over the keys
//   segment   pages at fixed positions. A row's softmax starts afresh in each, and the results are
//             folded from first to last, so no other division here can change its bits
//   unit      a tile over a segment: what a block does at a time
//   slab      the segments, of one lane or several, that are staged in FP16 for one launch
#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "ops/attention.h"

namespace lockstep::cuda::flash {

inline constexpr int kOctetRows = 8;
inline constexpr int kTileOctets = 16;
inline constexpr int kSegmentPages = 64;
inline constexpr int kSlabLanes = 32;

constexpr int group_of(const AttentionShape& shape) { return shape.query_heads / shape.kv_heads; }

// Of one KV head, for the step's first `rows`.
constexpr int octets_of(const AttentionShape& shape, int rows) {
  return divide_up(rows, kOctetRows) * group_of(shape);
}

// The rows of a prompt lane.
struct Chunk {
  int first_row, end_row;
  int position;

  constexpr int length() const { return position + end_row - first_row; }  // of the sequence
  constexpr int keys_seen(const AttentionShape& shape, int row) const {
    return shape.causal ? position + row - first_row + 1 : length();
  }
  constexpr int first_octet(const AttentionShape& shape) const {
    return first_row / kOctetRows * group_of(shape);
  }
  constexpr int tiles(const AttentionShape& shape) const {  // of one KV head
    return divide_up(octets_of(shape, end_row) - first_octet(shape), kTileOctets);
  }
};

struct Unit {
  Chunk chunk;
  int kv_head;
  int first_octet, octets;
  int first_page;   // in the sequence
  int pages;        // that some row sees; none if this is zero or less
  int clear_pages;  // the leading ones, which every row sees whole
  int staged_page;  // the first, in the slab
  int tile;         // in the slab, over all KV heads
  int turn;         // how many units of the tile come before this one in the slab
  bool last;        // of the tile, in any slab
};

struct Slab {
  // A lane's share: whole segments, or all that is left of the sequence.
  struct Part {
    Chunk chunk;
    int first_page;
    int staged_page, first_tile, first_unit;
  };

  std::array<Part, kSlabLanes> parts;
  int lanes = 0, pages = 0, tiles = 0, units = 0;

  // The last part whose `field` is at most `index`.
  constexpr const Part& part_at(int Part::* field, int index) const {
    int lane = 0;
    while (lane + 1 < lanes && parts[lane + 1].*field <= index) ++lane;
    return parts[lane];
  }

  // A tile's units come in the order of their segments. Within a segment the longest come first,
  // which leaves the shortest to even out the blocks at the end.
  constexpr Unit unit(const AttentionShape& shape, int index) const {
    const Part& part = part_at(&Part::first_unit, index);
    const Chunk& chunk = part.chunk;
    const int width = chunk.tiles(shape) * shape.kv_heads;
    const int turn = (index - part.first_unit) / width;
    const int tile = width - 1 - (index - part.first_unit) % width;
    const int first_octet = chunk.first_octet(shape) + tile / shape.kv_heads * kTileOctets;
    const int end_octet = std::min(first_octet + kTileOctets, octets_of(shape, chunk.end_row));
    const int first_row = std::max(first_octet / group_of(shape) * kOctetRows, chunk.first_row);
    const int end_row = std::min(divide_up(end_octet, group_of(shape)) * kOctetRows, chunk.end_row);
    const int first_page = part.first_page + turn * kSegmentPages;
    const int left = divide_up(chunk.keys_seen(shape, end_row - 1), kPageTokens) - first_page;
    return {.chunk = chunk,
            .kv_head = tile % shape.kv_heads,
            .first_octet = first_octet,
            .octets = end_octet - first_octet,
            .first_page = first_page,
            .pages = left < kSegmentPages ? left : kSegmentPages,
            .clear_pages = chunk.keys_seen(shape, first_row) / kPageTokens - first_page,
            .staged_page = part.staged_page + turn * kSegmentPages,
            .tile = part.first_tile + tile,
            .turn = turn,
            .last = left <= kSegmentPages};
  }
};

// An upper bound on Slab::tiles in a step of so many rows.
constexpr int most_slab_tiles(const AttentionShape& shape, int rows) {
  const int octets = octets_of(shape, rows + kSlabLanes * kOctetRows);
  return (octets / kTileOctets + kSlabLanes) * shape.kv_heads;
}

// Deals the lanes' pages into slabs, one after another.
class SlabPlanner {
 public:
  // `room` is in pages, and holds any one segment. `blocks` work on a slab together.
  SlabPlanner(const AttentionShape& shape, std::span<const Lane> lanes, int room, int blocks)
      : shape_(shape), lanes_(lanes), room_(room), blocks_(blocks) {}

  bool done() const { return lanes_.empty(); }

  Slab next() {
    Slab slab{};
    while (!done() && slab.lanes < kSlabLanes) {
      const Lane& lane = lanes_.front();
      const Chunk chunk{lane.first_row, lane.first_row + lane.rows, lane.position};
      const int tiles = chunk.tiles(shape_) * shape_.kv_heads;
      const int left = divide_up(chunk.length(), kPageTokens) - first_page_;
      const bool ends = slab.pages + left <= room_;
      const int pages = ends ? left : segments_that_fit(slab, tiles) * kSegmentPages;
      if (pages == 0) break;

      slab.parts[slab.lanes++] = {chunk, first_page_, slab.pages, slab.tiles, slab.units};
      slab.pages += pages;
      slab.tiles += tiles;
      slab.units += tiles * divide_up(pages, kSegmentPages);
      first_page_ = ends ? 0 : first_page_ + pages;
      if (!ends) break;
      lanes_ = lanes_.subspan(1);
    }
    return slab;
  }

 private:
  // A last round of units that would leave most blocks idle is better left to the next slab.
  int segments_that_fit(const Slab& slab, int tiles) const {
    const int most = (room_ - slab.pages) / kSegmentPages;
    const int units = slab.units + most * tiles;
    const int excess = units % blocks_;
    if (units < blocks_ || tiles > blocks_ / 2 || excess > blocks_ / 2) return most;
    return std::max(most - divide_up(excess, tiles), 0);
  }

  AttentionShape shape_;
  std::span<const Lane> lanes_;  // that have pages left
  int room_;
  int blocks_;
  int first_page_ = 0;  // of the first of them
};

}  // namespace lockstep::cuda::flash
