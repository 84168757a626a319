// The Gated DeltaNet op, and its portable kernel.
#include "backends/cuda/gated_delta/layer.cuh"
#include "backends/cuda/ops.h"
#include "backends/cuda/overlap.cuh"

namespace lockstep::cuda {
namespace gated_delta {
namespace {

// A thread has one channel of each part, and one column of the state, which lies as [key][value].
__global__ void __launch_bounds__(kSize)
    portable_kernel(Layer layer, DeviceStep step, RowsView in, OperandView out) {
  __shared__ float q[kSize], k[kSize], outputs[kSize];
  allow_next_kernel();
  await_previous_kernel();
  if (blockIdx.y >= step.counts->lanes) return;
  const DeviceLane lane = step.lanes[blockIdx.y];
  const int head = blockIdx.x;
  const int index = threadIdx.x;

  HeadMemory& memory = layer.memory(lane.slot, head);
  float state[kSize];
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    state[i] = lane.position == 0 ? 0 : memory.state[i * kSize + index];
  }
  Convolution convolutions[kZ];
  for (int part = 0; part < kZ; ++part) convolutions[part] = {layer, lane, head, part, index};
  const DecayGate decay(layer, head);

  for (int row = lane.first_row; row < lane.first_row + lane.rows; ++row) {
    const float* inputs = in.row(row);
    const auto input = [&](Part part) { return inputs[layer.column(part, head) + index]; };
    q[index] = silu(convolutions[kQ].next(input(kQ)));
    k[index] = silu(convolutions[kK].next(input(kK)));
    const float v = silu(convolutions[kV].next(input(kV)));
    __syncthreads();

    float q_dot_q = 0, k_dot_k = 0, k_dot_q = 0, state_dot_q = 0, state_dot_k = 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      q_dot_q = fmaf(q[i], q[i], q_dot_q);
      k_dot_k = fmaf(k[i], k[i], k_dot_k);
      k_dot_q = fmaf(k[i], q[i], k_dot_q);
      state_dot_q = fmaf(state[i], q[i], state_dot_q);
      state_dot_k = fmaf(state[i], k[i], state_dot_k);
    }
    const Update update{decay(inputs[layer.a_column(head)]), sigmoid(inputs[layer.b_column(head)]),
                        key_scale(k_dot_k), k_dot_q};
    const float change = update.change(v, state_dot_k);
    outputs[index] = update.output(state_dot_q, change) * query_scale(q_dot_q);
    __syncthreads();

#pragma unroll
    for (int i = 0; i < kSize; ++i) state[i] = update.state(state[i], k[i], change);
    float squares = 0;
    for (const float output : outputs) squares = fmaf(output, output, squares);
    out.store(row, head * kSize + index,
              outputs[index] * output_scale(squares, layer.epsilon) * layer.gain[index] *
                  silu(input(kZ)));
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < kSize; ++i) memory.state[i * kSize + index] = state[i];
  for (int part = 0; part < kZ; ++part) convolutions[part].save(memory, part, index);
}

class DeviceGatedDelta final : public GatedDelta {
 public:
  DeviceGatedDelta(Context& context, const GatedDeltaSpec& spec)
      : context_(context),
        fused_(context.routes().admits(Route::kFusedGdn, spec.shape)),
        conv_(spec.conv),
        decay_(spec.decay),
        decay_bias_(spec.decay_bias),
        gain_(spec.norm.gain),
        memories_(size_t(context.capacity().slots) * spec.shape.value_heads),
        layer_{.shape = spec.shape,
               .conv = reinterpret_cast<const float4*>(conv_.data()),
               .decay = decay_.data(),
               .decay_bias = decay_bias_.data(),
               .gain = gain_.data(),
               .epsilon = spec.norm.epsilon,
               .memories = memories_.data()} {}

  std::string_view route() const override {
    return fused_ ? Routes::name(Route::kFusedGdn) : kPortableRoute;
  }

  void run(const Step& /*step*/, const Rows& in, Operand& out) override {
    if (fused_) {
      launch_fused(context_, layer_, view(in), view_to_fill(out));
    } else {
      context_.launch(portable_kernel, grid(context_, layer_, kSize), layer_, context_.step(),
                      view(in), view_to_fill(out));
    }
  }

 private:
  Context& context_;
  bool fused_;
  DeviceArray<float> conv_;
  DeviceArray<float> decay_;
  DeviceArray<float> decay_bias_;
  DeviceArray<float> gain_;
  DeviceArray<HeadMemory> memories_;
  Layer layer_;
};

}  // namespace
}  // namespace gated_delta

std::unique_ptr<GatedDelta> make_gated_delta(Context& context, const GatedDeltaSpec& spec) {
  return std::make_unique<gated_delta::DeviceGatedDelta>(context, spec);
}

}  // namespace lockstep::cuda
