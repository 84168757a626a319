// The route "fused-gdn". A block holds its head's state in registers, loaded while the previous
// kernel still runs, and takes the lane's rows in batches. Each batch passes four stages:
//
//   activate   a thread for two channels    convolution and SiLU, in place
//   measure    a warp for a row             the norms of q and k, k.q, and the gates
//   advance    all threads, row by row      the recurrence
//   emit       a warp for a row             the gated norm
//
// Meanwhile the next batch is copied into a second buffer. No sum runs across rows, so a row's bits
// do not depend on its place in a batch.
#include <cuda_pipeline_primitives.h>

#include "backends/cuda/gated_delta/layer.cuh"
#include "backends/cuda/overlap.cuh"

namespace lockstep::cuda::gated_delta {
namespace {

constexpr int kWarp = 32;
constexpr int kThreads = 2 * kSize;
constexpr int kBatch = kThreads / kWarp;  // rows
// The last threads compute the gates of a row each: for a single row, in a warp that is idle.
constexpr int kFirstGateThread = kThreads - kBatch;

// Four neighbours, moved with one instruction.
struct alignas(16) Quad {
  float at[4];
};

struct Row {
  alignas(16) float parts[kParts][kSize];
  Update update;  // `decay` and `beta` arrive as a and b
  float query_scale;

  __device__ Quad quad(Part part, int index) const {
    return reinterpret_cast<const Quad*>(parts[part])[index];
  }
};

struct Shared {
  Row batches[2][kBatch];
  Quad outputs[kBatch][kSize / 4];  // before the scale of q
  Quad gain[kSize / 4];
  // These would not fit in the registers.
  DecayGate decay;
  int slot;
};

// Every one of kLanes neighbouring threads gets the same bits.
template <int kLanes>
__device__ float sum_across(float value) {
#pragma unroll
  for (int mask = 1; mask < kLanes; mask *= 2) {
    value = __fadd_rn(value, __shfl_xor_sync(~0U, value, mask));
  }
  return value;
}

// Of two vectors that a warp holds.
__device__ float dot(const Quad& a, const Quad& b) {
  float sum = 0;
  for (int i = 0; i < 4; ++i) sum = fmaf(a.at[i], b.at[i], sum);
  return sum_across<kWarp>(sum);
}

// A thread's two channels: of q and v in the block's first half, of k and z in its second. It alone
// touches them until it has activated them, so the copies need no barrier.
class Channels {
 public:
  __device__ Channels(const Layer& layer, const DeviceLane& lane, int head)
      : first_column_(layer.column(first(), head) + index()),
        second_column_(layer.column(second(), head) + index()),
        first_(layer, lane, head, first(), index()) {
    if (second() == kV) second_ = {layer, lane, head, kV, index()};
  }

  __device__ void fetch(Row& row, const float* inputs) const {
    __pipeline_memcpy_async(&row.parts[first()][index()], inputs + first_column_, sizeof(float));
    __pipeline_memcpy_async(&row.parts[second()][index()], inputs + second_column_, sizeof(float));
  }

  __device__ void activate(Row& row) {
    float& first_value = row.parts[first()][index()];
    float& second_value = row.parts[second()][index()];
    const float first_sum = first_.next(first_value);
    const float second_sum = second() == kV ? second_.next(second_value) : second_value;
    first_value = silu(first_sum);
    second_value = silu(second_sum);
  }

  __device__ void save(HeadMemory& memory) const {
    first_.save(memory, first(), index());
    if (second() == kV) second_.save(memory, kV, index());
  }

 private:
  __device__ static int index() { return threadIdx.x % kSize; }
  __device__ static int first() { return kQ + threadIdx.x / kSize; }
  __device__ static int second() { return kV + threadIdx.x / kSize; }

  int first_column_;
  int second_column_;
  Convolution first_;
  Convolution second_;
};

// A thread's share of the state: 16 keys by 4 values. Thread t has the values of quad t / 8, and
// the keys of quads t % 8, 8 + t % 8 and so on, so that eight neighbours read q and k without bank
// conflicts and finish a sum in three shuffles. In memory, the threads' n-th keys lie side by side.
class State {
 public:
  __device__ State(const HeadMemory& memory, bool empty) {
    if (empty) return;
    const float4* stored = reinterpret_cast<const float4*>(memory.state) + threadIdx.x;
#pragma unroll
    for (int n = 0; n < kKeys; ++n) {
      const float4 values = __ldcs(stored + n * kThreads);
      keys_[n] = {{values.x, values.y, values.z, values.w}};
    }
  }

  __device__ void advance(const Row& row, Quad* outputs) {
    const int key_quad = threadIdx.x % kSharers;
    const int value_quad = threadIdx.x / kSharers;
    Quad dot_k{};
    Quad dot_q{};
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      const Quad k = row.quad(kK, i * kSharers + key_quad);
      const Quad q = row.quad(kQ, i * kSharers + key_quad);
      for (int j = 0; j < 4; ++j) {
        add_product(dot_k, keys_[4 * i + j], k.at[j]);
        add_product(dot_q, keys_[4 * i + j], q.at[j]);
      }
    }

    const Update update = row.update;
    const Quad v = row.quad(kV, value_quad);
    Quad change;
    Quad output;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      change.at[j] = update.change(v.at[j], sum_across<kSharers>(dot_k.at[j]));
      output.at[j] = update.output(sum_across<kSharers>(dot_q.at[j]), change.at[j]);
    }
    if (key_quad == 0) outputs[value_quad] = output;

    // There are no registers to keep k in, so it is read again.
#pragma unroll
    for (int n = 0; n < kKeys; ++n) {
      const float k = row.quad(kK, n / 4 * kSharers + key_quad).at[n % 4];
      for (int j = 0; j < 4; ++j) keys_[n].at[j] = update.state(keys_[n].at[j], k, change.at[j]);
    }
  }

  __device__ void save(HeadMemory& memory) const {
    Quad* stored = reinterpret_cast<Quad*>(memory.state) + threadIdx.x;
#pragma unroll
    for (int n = 0; n < kKeys; ++n) stored[n * kThreads] = keys_[n];
  }

 private:
  static constexpr int kSharers = kThreads / (kSize / 4);  // the threads that have the same values
  static constexpr int kKeys = kSize / kSharers;

  __device__ static void add_product(Quad& sum, const Quad& values, float factor) {
    for (int j = 0; j < 4; ++j) sum.at[j] = fmaf(values.at[j], factor, sum.at[j]);
  }

  Quad keys_[kKeys]{};
};

// Starts copying `count` rows, from `first_row` on.
__device__ void fetch(Row* batch, int first_row, int count, const Layer& layer, RowsView in,
                      const Channels& channels) {
#pragma unroll 1
  for (int i = 0; i < count; ++i) channels.fetch(batch[i], in.row(first_row + i));
  if (const int i = int(threadIdx.x) - kFirstGateThread; i >= 0 && i < count) {
    const float* inputs = in.row(first_row + i);
    Update& update = batch[i].update;
    __pipeline_memcpy_async(&update.decay, inputs + layer.a_column(blockIdx.x), sizeof(float));
    __pipeline_memcpy_async(&update.beta, inputs + layer.b_column(blockIdx.x), sizeof(float));
  }
  __pipeline_commit();
}

__device__ void measure(Row* batch, int count, const DecayGate& decay) {
  if (const int i = threadIdx.x / kWarp; i < count) {
    const Quad q = batch[i].quad(kQ, threadIdx.x % kWarp);
    const Quad k = batch[i].quad(kK, threadIdx.x % kWarp);
    const float q_dot_q = dot(q, q);
    const float k_dot_k = dot(k, k);
    const float k_dot_q = dot(k, q);
    if (threadIdx.x % kWarp == 0) {
      batch[i].query_scale = query_scale(q_dot_q);
      batch[i].update.key_scale = key_scale(k_dot_k);
      batch[i].update.k_dot_q = k_dot_q;
    }
  }
  if (const int i = int(threadIdx.x) - kFirstGateThread; i >= 0 && i < count) {
    Update& update = batch[i].update;
    update.decay = decay(update.decay);
    update.beta = sigmoid(update.beta);
  }
}

__device__ void emit(const Shared& shared, const Row* batch, int first_row, int count,
                     float epsilon, const OperandView& out) {
  const int i = threadIdx.x / kWarp;
  const int quad = threadIdx.x % kWarp;
  if (i >= count) return;
  Quad y = shared.outputs[i][quad];
  const Quad gain = shared.gain[quad];
  const Quad gate = batch[i].quad(kZ, quad);
  for (float& value : y.at) value *= batch[i].query_scale;
  const float scale = output_scale(dot(y, y), epsilon);
  for (int j = 0; j < 4; ++j) y.at[j] = y.at[j] * gain.at[j] * gate.at[j] * scale;
  const int column = blockIdx.x * kSize + 4 * quad;
  out.store(first_row + i, column, y.at[0], y.at[1]);
  out.store(first_row + i, column + 2, y.at[2], y.at[3]);
}

// Two blocks fit on a multiprocessor, or one beside a projection's.
__global__ void __launch_bounds__(kThreads, 2)
    fused_kernel(Layer layer, DeviceStep step, RowsView in, OperandView out) {
  __shared__ Shared shared;
  allow_next_kernel();
  if (blockIdx.y >= step.counts->lanes) return await_previous_kernel();
  const DeviceLane lane = step.lanes[blockIdx.y];
  const int head = blockIdx.x;

  // Only earlier steps wrote any of this.
  State state(layer.memory(lane.slot, head), lane.position == 0);
  Channels channels(layer, lane, head);
  if (threadIdx.x == kFirstGateThread) {
    shared.decay = {layer, head};
    shared.slot = lane.slot;
  }
  if (threadIdx.x < kSize / 4) {
    shared.gain[threadIdx.x] = reinterpret_cast<const Quad*>(layer.gain)[threadIdx.x];
  }
  await_previous_kernel();

  const int end = lane.first_row + lane.rows;
  fetch(shared.batches[0], lane.first_row, min(lane.rows, kBatch), layer, in, channels);
  for (int row = lane.first_row, buffer = 0; row < end; row += kBatch, buffer ^= 1) {
    Row* batch = shared.batches[buffer];
    const int count = min(end - row, kBatch);
    __pipeline_wait_prior(0);
#pragma unroll 4
    for (int i = 0; i < count; ++i) channels.activate(batch[i]);
    __syncthreads();

    // Every warp has now emitted the batch before, which frees its buffer and `outputs`.
    if (const int next = row + kBatch; next < end) {
      fetch(shared.batches[buffer ^ 1], next, min(end - next, kBatch), layer, in, channels);
    }
    measure(batch, count, shared.decay);
    __syncthreads();

#pragma unroll 1
    for (int i = 0; i < count; ++i) state.advance(batch[i], shared.outputs[i]);
    __syncthreads();

    emit(shared, batch, row, count, layer.epsilon, out);
  }
  HeadMemory& memory = layer.memory(shared.slot, head);
  state.save(memory);
  channels.save(memory);
}

}  // namespace

void launch_fused(Context& context, const Layer& layer, RowsView in, const OperandView& out) {
  context.launch(fused_kernel, grid(context, layer, kThreads), layer, context.step(), in, out);
}

}  // namespace lockstep::cuda::gated_delta
