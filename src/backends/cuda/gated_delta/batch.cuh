// The rows of a reply in shared memory, and all that the route "fused-gdn" does to them before and
// after the recurrence.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "backends/cuda/gated_delta/state.cuh"

namespace lockstep::cuda::gated_delta {

inline constexpr int kWarps = kThreads / kWarp;

template <int kRows>
struct Batch {
  // The last threads compute the gates of a row each: for a single row, in a warp that is idle.
  static constexpr int kFirstGateThread = kThreads - kRows;

  // The convolution's history, and then the rows.
  alignas(16) float places[kPast + kRows][kParts][kSize];
  alignas(16) float changes[kRows][kSize];
  alignas(16) float gain[kSize];
  Update updates[kRows];  // `decay` and `beta` arrive as a and b
  float query_scales[kRows];
  uchar4 windows[kRows];  // the places that a row convolves, oldest first
  DecayGate decay;

  __device__ float* part(int row, int part) { return places[kPast + row][part]; }
  __device__ static int gate_row() { return int(threadIdx.x) - kFirstGateThread; }
};

__device__ inline uchar4 window_of(Tree tree, int row) {
  const auto before = [&](int place) {
    return place > kPast ? kPast + tree.parent(place - kPast) : place - 1;
  };
  const int parent = before(kPast + row);
  const int grandparent = before(parent);
  return make_uchar4(before(grandparent), grandparent, parent, kPast + row);
}

__device__ inline void copy_async(float* to, const float* from) {
  __pipeline_memcpy_async(to, from, sizeof(float));
}

// A thread's two channels: of q and v in the block's first half, of k and z in its second. It alone
// touches their history, and their rows until it has activated them, so these need no barrier.
template <int kRows>
class Channels {
 public:
  __device__ Channels(Batch<kRows>& batch, const Layer& layer, const DeviceLane& lane,
                      RowSet accepted)
      : batch_(batch), sigmoid_gate_(layer.shape.sigmoid_gate) {
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      columns_[c] = layer.column(part(c), blockIdx.x) + index();
      if (!convolves(c)) continue;
      taps_[c] = layer.conv[columns_[c]];
      if (lane.position == 0) {
        set_history(c, {});
      } else {
        const auto past = layer.history(lane.slot, blockIdx.x, accepted, part(c));
        for (int tap = 0; tap < kPast; ++tap) copy_async(&at(tap, c), past[tap] + index());
      }
    }
  }

  // Copies `count` rows, from `first_row` on, and waits for all of the thread's copies.
  __device__ void fetch(const Layer& layer, RowsView in, int first_row, int count) const {
#pragma unroll 1
    for (int row = 0; row < count; ++row) {
      const float* inputs = in.row(first_row + row);
#pragma unroll
      for (int c = 0; c < 2; ++c) copy_async(&at(kPast + row, c), inputs + columns_[c]);
    }
    if (const int row = batch_.gate_row(); row >= 0 && row < count) {
      const float* inputs = in.row(first_row + row);
      copy_async(&batch_.updates[row].decay, inputs + layer.a_column(blockIdx.x));
      copy_async(&batch_.updates[row].beta, inputs + layer.b_column(blockIdx.x));
    }
    __pipeline_commit();
    __pipeline_wait_prior(0);
  }

  // Convolution and SiLU. The first row enters the history, and the drafts the log.
  // It works in place, so it goes backwards: a row needs its ancestors' inputs.
  __device__ void activate(int count, Transition* log) const {
    const float3 first = history(0, 1);
    const float3 second = history(1, 1);
#pragma unroll 1
    for (int last = count - 1; last >= 0; last -= kGroup) activate_group(last, log);
    set_history(0, first);
    set_history(1, second);
  }

  __device__ void save(HeadMemory& memory) const {
    for (int c = 0; c < 2; ++c) {
      if (convolves(c)) memory.set_history(part(c), index(), history(c, 0));
    }
  }

 private:
  static constexpr int kGroup = kRows < 4 ? kRows : 4;  // rows whose latencies overlap

  __device__ static int index() { return threadIdx.x % kSize; }
  __device__ static int part(int c) { return 2 * c + threadIdx.x / kSize; }
  __device__ static bool convolves(int c) { return c == 0 || threadIdx.x < kSize; }

  __device__ float& at(int place, int c) const { return batch_.places[place][part(c)][index()]; }

  __device__ float3 history(int c, int first) const {
    return {at(first, c), at(first + 1, c), at(first + 2, c)};
  }
  __device__ void set_history(int c, float3 past) const {
    at(0, c) = past.x;
    at(1, c) = past.y;
    at(2, c) = past.z;
  }

  __device__ void activate_group(int last, Transition* log) const {
    float inputs[kGroup][2];
    float results[kGroup][2];
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const int row = max(last - i, 0);
      const uchar4 window = kRows == 1 ? window_of({}, 0) : batch_.windows[row];
      for (int c = 0; c < 2; ++c) {
        inputs[i][c] = at(window.w, c);
        // Reading z's window too, and dropping the sum, keeps branches out of the group.
        const float3 past{at(window.x, c), at(window.y, c), at(window.z, c)};
        const float sum = convolve(taps_[c], past, inputs[i][c]);
        results[i][c] =
            silu_or_sigmoid(convolves(c) ? sum : inputs[i][c], !convolves(c) && sigmoid_gate_);
      }
    }
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const int row = last - i;
      for (int c = 0; c < 2; ++c) {
        if (row >= 0) at(kPast + row, c) = results[i][c];
        if (row > 0 && convolves(c)) log[row - 1].inputs[part(c)][index()] = inputs[i][c];
      }
    }
  }

  Batch<kRows>& batch_;
  bool sigmoid_gate_;
  int columns_[2];
  float4 taps_[2]{};
};

// Of two vectors that a warp holds. Every thread gets the same bits.
__device__ inline float dot(const Quad& a, const Quad& b) {
  float sum = 0;
  for (int i = 0; i < 4; ++i) sum = fmaf(a.at[i], b.at[i], sum);
#pragma unroll
  for (int mask = 1; mask < kWarp; mask *= 2) sum = add_across(sum, sum, mask);
  return sum;
}

// The norms of q and k, k.q, and the gates.
template <int kRows>
__device__ void measure(Batch<kRows>& batch, int count) {
#pragma unroll 1
  for (int row = threadIdx.x / kWarp; row < count; row += kWarps) {
    const Quad q = quad(batch.part(row, kQ), threadIdx.x % kWarp);
    const Quad k = quad(batch.part(row, kK), threadIdx.x % kWarp);
    const float q_dot_q = dot(q, q);
    const float k_dot_k = dot(k, k);
    const float k_dot_q = dot(k, q);
    if (threadIdx.x % kWarp == 0) {
      batch.query_scales[row] = query_scale(q_dot_q);
      batch.updates[row].key_scale = key_scale(k_dot_k);
      batch.updates[row].k_dot_q = k_dot_q;
    }
  }
  if (const int row = batch.gate_row(); row >= 0 && row < count) {
    Update& update = batch.updates[row];
    update.decay = batch.decay(update.decay);
    update.beta = sigmoid(update.beta);
  }
}

// The outputs under their gated norm, and the rest of each draft's transition.
template <int kRows>
__device__ void emit(Batch<kRows>& batch, int first_row, int count, float epsilon, Transition* log,
                     const OperandView& out) {
  const int index = threadIdx.x % kWarp;
#pragma unroll 1
  for (int row = threadIdx.x / kWarp; row < count; row += kWarps) {
    const Update update = batch.updates[row];
    const Quad change = quad(batch.changes[row], index);
    const Quad gain = quad(batch.gain, index);
    const Quad gate = quad(batch.part(row, kZ), index);
    Quad y = quad(batch.part(row, kV), index);
    if (log && row > 0) {
      Transition& logged = log[row - 1];
      reinterpret_cast<Quad*>(logged.k)[index] = quad(batch.part(row, kK), index);
      reinterpret_cast<Quad*>(logged.change)[index] = change;
      if (index == 0) logged.decay = update.decay;
    }
    for (int j = 0; j < 4; ++j) {
      y.at[j] = update.output(y.at[j], change.at[j]) * batch.query_scales[row];
    }
    const float scale = output_scale(dot(y, y), epsilon);
    for (int j = 0; j < 4; ++j) y.at[j] = y.at[j] * gain.at[j] * gate.at[j] * scale;
    const int column = blockIdx.x * kSize + 4 * index;
    out.store(first_row + row, column, y.at[0], y.at[1]);
    out.store(first_row + row, column + 2, y.at[2], y.at[3]);
  }
}

}  // namespace lockstep::cuda::gated_delta
