// The Gated DeltaNet op, and its portable kernel.
#include "backends/cuda/gated_delta/chunked.cuh"
#include "backends/cuda/ops.h"
#include "backends/cuda/overlap.cuh"
#include "backends/cuda/rotation/basis.cuh"

namespace lockstep::cuda {
namespace gated_delta {
namespace {

// A thread's part of a head: one channel of each part, and one column of the state.
struct Column {
  float state[kSize]{};
  float3 past[kZ]{};

  // What the slot keeps, followed by a logged path.
  __device__ void load(const Layer& layer, int slot, RowSet path) {
    const HeadMemory& memory = layer.memory(slot, blockIdx.x);
#pragma unroll
    for (int i = 0; i < kSize; ++i) state[i] = memory.state[HeadMemory::place(i, threadIdx.x)];
#pragma unroll
    for (int part = 0; part < kZ; ++part) {
      const auto inputs = layer.history(slot, blockIdx.x, path, part);
      past[part] = {inputs[0][threadIdx.x], inputs[1][threadIdx.x], inputs[2][threadIdx.x]};
    }
    for (; path != 0; path &= path - 1) {
      const Transition& logged = layer.log(slot, blockIdx.x)[first_of(path) - 1];
      apply(logged.decay, logged.k, logged.change[threadIdx.x]);
    }
  }

  __device__ void save(HeadMemory& memory) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) memory.state[HeadMemory::place(i, threadIdx.x)] = state[i];
#pragma unroll
    for (int part = 0; part < kZ; ++part) memory.set_history(part, threadIdx.x, past[part]);
  }

  __device__ float activate(const Layer& layer, Part part, float m) {
    const float4 taps = layer.conv[layer.column(part, blockIdx.x) + threadIdx.x];
    const float sum = convolve(taps, past[part], m);
    past[part] = {past[part].y, past[part].z, m};
    return silu(sum);
  }

  __device__ void apply(float decay, const float* k, float change) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) state[i] = next_state(decay, state[i], k[i], change);
  }
};

// A block takes a value head (x) of a lane (y): one of the step's, or else a piece of a prompt.
__global__ void __launch_bounds__(kSize)
    portable_kernel(Layer layer, DeviceStep step, DeviceLane piece, RowsView in, OperandView out) {
  __shared__ float q[kSize], k[kSize], outputs[kSize];
  allow_next_kernel();
  await_previous_kernel();
  if (blockIdx.y >= step.counts->lanes) return;
  const DeviceLane lane = piece.rows > 0 ? piece : step.lanes[blockIdx.y];
  const int head = blockIdx.x;
  const int index = threadIdx.x;

  Column column;
  const DecayGate decay(layer, head);
  const int committed = lane.replying ? 1 : lane.rows;
  for (int row = 0; row < lane.rows; ++row) {
    const bool draft = row >= committed;
    if (row == 0 ? lane.position > 0 : draft && lane.tree.parent(row) != row - 1) {
      column.load(layer, lane.slot, draft ? lane.tree.path(lane.tree.parent(row)) : lane.accepted);
    }
    const float* inputs = in.row(lane.first_row + row);
    const auto input = [&](int part) { return inputs[layer.column(part, head) + index]; };
    q[index] = column.activate(layer, kQ, input(kQ));
    k[index] = column.activate(layer, kK, input(kK));
    const float v = column.activate(layer, kV, input(kV));
    __syncthreads();

    float q_dot_q = 0, k_dot_k = 0, k_dot_q = 0, state_dot_q = 0, state_dot_k = 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      q_dot_q = fmaf(q[i], q[i], q_dot_q);
      k_dot_k = fmaf(k[i], k[i], k_dot_k);
      k_dot_q = fmaf(k[i], q[i], k_dot_q);
      state_dot_q = fmaf(column.state[i], q[i], state_dot_q);
      state_dot_k = fmaf(column.state[i], k[i], state_dot_k);
    }
    const Update update{decay(inputs[layer.a_column(head)]), sigmoid(inputs[layer.b_column(head)]),
                        key_scale(k_dot_k), k_dot_q};
    const float change = update.change(v, state_dot_k);
    outputs[index] = update.output(state_dot_q, change) * query_scale(q_dot_q);
    __syncthreads();

    column.apply(update.decay, k, change);
    if (row == committed - 1) column.save(layer.memory(lane.slot, head));
    if (draft) {
      Transition& logged = layer.log(lane.slot, head)[row - 1];
      logged.k[index] = k[index];
      logged.change[index] = change;
      for (int part = 0; part < kZ; ++part) logged.inputs[part][index] = input(part);
      if (index == 0) logged.decay = update.decay;
    }

    float squares = 0;
    for (const float output : outputs) squares = fmaf(output, output, squares);
    out.store(lane.first_row + row, head * kSize + index,
              outputs[index] * output_scale(squares, layer.epsilon) * layer.gain[index] *
                  silu_or_sigmoid(input(kZ), layer.shape.sigmoid_gate));
    __syncthreads();
  }
}

class DeviceGatedDelta final : public GatedDelta {
 public:
  DeviceGatedDelta(Context& context, const GatedDeltaSpec& spec)
      : context_(context),
        hint_(context),
        fused_(context.routes().admits(Route::kFusedGdn, spec.shape)),
        conv_(spec.conv),
        decay_(spec.decay),
        decay_bias_(spec.decay_bias),
        gain_(spec.norm.gain),
        memories_(size_t(context.capacity().slots) * spec.shape.value_heads),
        logs_(memories_.size() * context.capacity().drafts),
        layer_{.shape = spec.shape,
               .conv = reinterpret_cast<const float4*>(conv_.data()),
               .decay = decay_.data(),
               .decay_bias = decay_bias_.data(),
               .gain = gain_.data(),
               .epsilon = spec.norm.epsilon,
               .memories = memories_.data(),
               .logs = logs_.data(),
               .drafts = context.capacity().drafts} {
    route_ = fused_ ? Routes::name(Route::kFusedGdn) : kPortableRoute;
    if (context.routes().admits(Route::kChunkedGdn, spec.shape)) {
      chunked_ = &context.shared<ChunkedPrompts>();
      chunked_->reserve(spec.shape, context.capacity());
      route_.append(" + ").append(Routes::name(Route::kChunkedGdn));
    }
  }

  std::string_view route() const override { return route_; }

  void run(const Step& /*step*/, const Rows& in, Operand& out) override {
    const OperandView filled = hint_.watch(view_to_fill(out));
    context_.for_replies([&] {
      if (fused_) {
        launch_fused(context_, layer_, view(in), filled);
      } else {
        launch_portable({}, context_.bounds().lanes, view(in), filled);
      }
    });
    const Prompts prompts = context_.prompts();
    if (prompts.lanes.empty()) return;
    if (chunked_) return chunked_->run(context_, layer_, view(in), filled);
    for (const Lane& lane : prompts.lanes) {
      const Region state = layer_.region(lane.slot);
      lane.for_each_piece([&](const Lane& piece, const Snapshot* snapshot) {
        launch_portable({piece.slot, piece.position, piece.first_row, piece.rows}, 1, view(in),
                        filled);
        if (snapshot) context_.queue_copy(snapshot->place_of(state), state);
      });
    }
  }

  void list_regions(int slot, std::vector<Region>& regions) const override {
    regions.push_back(layer_.region(slot));
  }

 private:
  void launch_portable(const DeviceLane& piece, int lanes, RowsView in, const OperandView& out) {
    context_.launch(portable_kernel, {dim3(layer_.shape.value_heads, lanes), dim3(kSize)}, layer_,
                    context_.step(), piece, in, out);
  }

  Context& context_;
  RotationHint hint_;
  bool fused_;
  ChunkedPrompts* chunked_ = nullptr;
  std::string route_;
  DeviceArray<float> conv_;
  DeviceArray<float> decay_;
  DeviceArray<float> decay_bias_;
  DeviceArray<float> gain_;
  DeviceArray<HeadMemory> memories_;
  DeviceArray<Transition> logs_;
  Layer layer_;
};

}  // namespace
}  // namespace gated_delta

std::unique_ptr<GatedDelta> make_gated_delta(Context& context, const GatedDeltaSpec& spec) {
  return std::make_unique<gated_delta::DeviceGatedDelta>(context, spec);
}

}  // namespace lockstep::cuda
