// The route "fused-gdn", for replies. A block takes a value head (x) of a lane (y). While the
// previous kernel still runs, it loads the head's state into registers and replays the accepted
// drafts. Then the lane's rows pass four stages as one batch:
//
//   activate   a thread for two channels    convolution and SiLU, in place
//   measure    a warp for a row             the norms of q and k, k.q, and the gates
//   walk       a warp for 16 values         the recurrence
//   emit       a warp for a row             the gated norm, and the log
//
// No sum runs across rows, so a row's bits do not depend on its place in a batch or a tree.
#include "backends/cuda/gated_delta/batch.cuh"
#include "backends/cuda/gated_delta/itinerary.cuh"
#include "backends/cuda/overlap.cuh"
#include "backends/cuda/rotation/basis.cuh"

namespace lockstep::cuda::gated_delta {
namespace {

template <int kRows>
__device__ void probe(const State& state, Batch<kRows>& batch, int row) {
  state.probe(batch.part(row, kQ), batch.part(row, kK), batch.part(row, kV), batch.updates[row],
              batch.changes[row]);
}

template <int kRows>
__device__ void apply(State& state, Batch<kRows>& batch, int row) {
  state.apply(batch.updates[row].decay, batch.part(row, kK), batch.changes[row]);
}

// Puts the transitions back where the last step had them, and applies them.
__device__ void replay(State& state, Batch<kMaxTreeRows>& batch, const Transition* log,
                       RowSet accepted) {
  const int index = threadIdx.x % kSize;
#pragma unroll 1
  for (RowSet rows = accepted; rows != 0; rows &= rows - 1) {
    const int row = first_of(rows);
    const Transition& logged = log[row - 1];
    if (threadIdx.x < kSize) {
      copy_async(&batch.part(row, kK)[index], &logged.k[index]);
    } else {
      copy_async(&batch.changes[row][index], &logged.change[index]);
    }
    if (threadIdx.x == 0) copy_async(&batch.updates[row].decay, &logged.decay);
  }
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
#pragma unroll 1
  for (RowSet rows = accepted; rows != 0; rows &= rows - 1) apply(state, batch, first_of(rows));
}

__device__ void walk(State& state, Batch<kMaxTreeRows>& batch, const Move* moves, int length,
                     HeadMemory& memory) {
  Move next = moves[0];
#pragma unroll 1
  for (int i = 1; i <= length; ++i) {
    const Move move = next;
    next = moves[i];
    if (move.action() == Move::kProbe) {
      probe(state, batch, move.row());
    } else if (move.action() == Move::kApply) {
      apply(state, batch, move.row());
    } else if (move.action() == Move::kSave) {
      state.save(memory);
    } else {
      state.restore(memory);
    }
  }
}

constexpr int kHeadsToASpan = Rotation::kSpan / kSize;

// The later of two neighbouring heads' blocks rotates their outputs, with a warp for kRows / kWarps
// rows.
template <int kRows>
__device__ void rotate_outputs(const Rotation& rotation, const OperandView& out, int first_row,
                               int rows) {
  using Span = RotatedSpan<kWarp / divide_up(kRows, kWarps)>;
  const int head = blockIdx.x;
  const int row = first_row + threadIdx.x / kWarp * Span::kRows, end_row = first_row + rows;
  __syncthreads();
  if (row >= end_row) return;
  for_each_completed_span(rotation, out, row, {head, head + 1, kHeadsToASpan},
                          [&](int span) { Span(rotation, out, span, row, end_row).store(); });
}

// Two blocks fit on a multiprocessor, or one beside a projection's. Without kTrees, no lane has
// drafts or names accepted ones.
template <bool kTrees>
__global__ void __launch_bounds__(kThreads, 2)
    fused_kernel(Layer layer, DeviceStep step, RowsView in, OperandView out, Rotation rotation) {
  constexpr int kRows = kTrees ? kMaxTreeRows : 1;
  __shared__ Batch<kRows> batch;
  __shared__ Itinerary itinerary;
  allow_next_kernel();
  if (blockIdx.y >= step.counts->lanes) return await_previous_kernel();
  const DeviceLane lane = step.lanes[blockIdx.y];
  const int head = blockIdx.x;
  const int rows = kTrees ? lane.rows : 1;
  const bool drafts = rows > 1;
  const RowSet accepted = kTrees && lane.position > 0 ? lane.accepted : 0;
  HeadMemory& memory = layer.memory(lane.slot, head);
  Transition* const log = drafts ? layer.log(lane.slot, head) : nullptr;

  // Only earlier steps wrote any of this.
  State state;
  if (lane.position > 0) state.stream_in(memory);
  const Channels channels(batch, layer, lane, accepted);
  if (threadIdx.x == kThreads - 1) batch.decay = {layer, head};
  if (threadIdx.x < kSize) copy_async(&batch.gain[threadIdx.x], &layer.gain[threadIdx.x]);
  if constexpr (kTrees) {
    const Tree tree = drafts ? lane.tree : Tree{};
    if (threadIdx.x < kWarp) itinerary.plan(tree, rows);
    if (const int row = batch.gate_row(); row >= 0) batch.windows[row] = window_of(tree, row);
    if (accepted != 0) replay(state, batch, layer.log(lane.slot, head), accepted);
    __syncthreads();
  }
  if (rotation && threadIdx.x < kWarp) prefetch_factors(rotation, head / kHeadsToASpan);
  await_previous_kernel();

  channels.fetch(layer, in, lane.first_row, rows);
  channels.activate(rows, log);
  __syncthreads();
  measure(batch, rows);
  __syncthreads();
  if constexpr (kTrees) {
    walk(state, batch, itinerary.moves, itinerary.length, memory);
  } else {
    probe(state, batch, 0);
    apply(state, batch, 0);
  }
  __syncthreads();
  emit(batch, lane.first_row, rows, layer.epsilon, log, out);
  if (!drafts) state.save(memory);
  channels.save(memory);
  if (rotation) rotate_outputs<kRows>(rotation, out, lane.first_row, rows);
}

}  // namespace

void launch_fused(Context& context, const Layer& layer, RowsView in, const OperandView& out) {
  const StepBounds& bounds = context.bounds();
  const auto kernel = bounds.drafts ? fused_kernel<true> : fused_kernel<false>;
  context.launch(kernel, {dim3(layer.shape.value_heads, bounds.lanes), dim3(kThreads)}, layer,
                 context.step(), in, out, RotationPromise::of_step(out));
}

}  // namespace lockstep::cuda::gated_delta
