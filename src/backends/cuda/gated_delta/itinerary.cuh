// The order in which the route "fused-gdn" takes its state through a batch's tree.
#pragma once

#include "backends/cuda/gated_delta/state.cuh"

namespace lockstep::cuda::gated_delta {

// One word, so that a move can be loaded ahead and taken apart only when its turn comes.
class Move {
 public:
  enum Action { kProbe, kApply, kSave, kRestore };

  Move() = default;
  __device__ Move(Action action, int row) : code_(4 * row + action) {}

  __device__ Action action() const { return static_cast<Action>(code_ % 4); }
  __device__ int row() const { return code_ / 4; }

 private:
  unsigned code_;
};

// The state goes to each parent in turn, and all its children are probed there. So a draft without
// children is never applied, and only a parent on another branch needs the state restored.
// With drafts, the state is saved after the first row. Without, that row is probed and applied.
struct Itinerary {
  // Row r is probed once, and as a parent takes at most r + 2 moves more. One more may be read.
  Move moves[kMaxTreeRows * (kMaxTreeRows + 5) / 2 + 1];
  int length;

  // By the block's first warp. Each thread writes the moves of one parent.
  __device__ void plan(Tree tree, int rows) {
    const int row = threadIdx.x;
    RowSet children = 0;
#pragma unroll
    for (int child = 1; child < kMaxTreeRows; ++child) {
      if (child < rows && tree.parent(child) == row) children |= RowSet{1} << child;
    }
    const bool visited = children != 0 || row == 0;
    const RowSet path = visited ? tree.path(row) | 1 : 0;
    const RowSet earlier = __ballot_sync(~0U, visited) & ((RowSet{1} << row) - 1);
    const RowSet previous = __shfl_sync(~0U, path, last_of(earlier | 1));
    const RowSet held = row == 0 ? 0 : previous;
    const bool restores = visited && (held & ~path) != 0;
    const bool saves = rows > 1 && row == 0;
    const RowSet missing = path & ~(restores ? 1 : held);

    Move* next = moves + 1 + sum_before(restores + __popc(missing) + saves + __popc(children));
    const auto add = [&](Move::Action action, RowSet set) {
      for (; set != 0; set &= set - 1) *next++ = {action, first_of(set)};
    };
    if (row == 0) moves[0] = {Move::kProbe, 0};
    if (restores) *next++ = {Move::kRestore, 0};
    add(Move::kApply, missing);
    if (saves) *next++ = {Move::kSave, 0};
    add(Move::kProbe, children);
    if (row == kWarp - 1) length = static_cast<int>(next - moves);
  }

 private:
  // Over the warp's threads before this one.
  __device__ static int sum_before(int value) {
    int sum = value;
#pragma unroll
    for (unsigned distance = 1; distance < kWarp; distance *= 2) {
      const int lower = __shfl_up_sync(~0U, sum, distance);
      if (threadIdx.x >= distance) sum += lower;
    }
    return sum - value;
  }
};

}  // namespace lockstep::cuda::gated_delta
