// Where an NgramInjection keeps its rows of Z. All of it is constexpr, for kernels, and `AnyLane`
// is a Lane or a back end's copy of one.
//
// A step commits, then reads, and only then stores its own rows.
#pragma once

#include <cstddef>

#include "ops/ngram.h"

namespace lockstep {

class NgramHistory {
 public:
  constexpr NgramHistory(const NgramShape& shape, const StreamShape& streams, int drafts)
      : values_(streams.values()), history_(shape.history()), drafts_(drafts) {}

  // A slot has a ring of the last positions, and then a row for each draft.
  constexpr size_t size(int slots) const { return size_t(slots) * (history_ + drafts_) * values_; }
  constexpr void place_at(float* data) { data_ = data; }

  Region region(int slot) const {
    return std::as_writable_bytes(std::span(kept(slot, 0), history_ * values_));
  }

  constexpr float* kept(int slot, int position) const {
    return data_ + size(slot) + position % history_ * values_;
  }

  // Moves the accepted drafts into the ring: every `stride`-th value from `first` up to `end`.
  template <class AnyLane>
  constexpr void commit(const AnyLane& lane, int first, int end, int stride) const {
    int position = lane.position;
    for (int row = drafts_; row > 0 && position > 0 && lane.position - position < history_; --row) {
      if ((lane.accepted >> row & 1) == 0) continue;
      float* to = kept(lane.slot, --position);
      for (int i = first; i < end; i += stride) to[i] = logged(lane.slot, row)[i];
    }
  }

  // The lane's row that lies `places` before one. If negative, it counts back from the lane's
  // position.
  template <class AnyLane>
  static constexpr int row_before(const AnyLane& lane, int row, int places) {
    for (; lane.replying && places > 0 && row > 0; --places) row = lane.tree.parent(row);
    return row - places;
  }

  // Where a row of the lane is to be stored, or null if no later step needs it.
  template <class AnyLane>
  constexpr float* place_of(const AnyLane& lane, int row) const {
    if (lane.replying && row > 0) return logged(lane.slot, row);
    const bool recent = lane.replying || lane.rows - row <= history_;
    return recent ? kept(lane.slot, lane.position + row) : nullptr;
  }

 private:
  constexpr float* logged(int slot, int row) const {
    return data_ + size(slot) + (history_ + row - 1) * values_;
  }

  float* data_ = nullptr;
  size_t values_;
  int history_, drafts_;
};

}  // namespace lockstep
