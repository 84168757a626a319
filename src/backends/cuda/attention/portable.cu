// Attention for any shape on any card: a block walks all the keys of one head of one row.
#include "backends/cuda/attention/attention.h"
#include "backends/cuda/attention/portable.cuh"
#include "backends/cuda/overlap.cuh"

namespace lockstep::cuda {
namespace attention {
namespace {

// Blocks: rows, KV heads, then key or value. Threads: a head's size.
__global__ void store_portably(LayerView layer) {
  __shared__ float head[kMaxHeadSize];
  allow_next_kernel();
  await_previous_kernel();
  const int index = blockIdx.x;
  const int kv_head = blockIdx.y;
  const bool values = blockIdx.z == 1;
  if (index >= layer.step.counts->rows) return;
  const DeviceRow row = layer.step.rows[index];
  const DeviceLane lane = layer.step.lanes[row.lane];
  layer.commit(lane, index - lane.first_row, kv_head, [&](const Place& from, const Place& to) {
    Plane(layer, to, values).copy(Plane(layer, from, values), threadIdx.x);
  });
  prepare_head(values ? Transform{} : layer.key_transform,
               values ? layer.value(index, kv_head) : layer.key(index, kv_head),
               layer.shape.head_size, row.position, head);
  Plane(layer, layer.destination(lane, index - lane.first_row, kv_head), values)
      .write(head, threadIdx.x);
}

// Blocks: rows, query heads.
__global__ void __launch_bounds__(kPortableThreads)
    attend_portably(LayerView layer, OperandView out) {
  allow_next_kernel();
  await_previous_kernel();
  const int row = blockIdx.x;
  if (row >= layer.step.counts->rows) return;
  attend_head(layer, out, row, blockIdx.y, horizon(layer.step, row, layer.shape.causal) + 1,
              [](int key) { return key; });
}

class PortableAttention final : public Layer {
 public:
  PortableAttention(Context& context, const AttentionSpec& spec)
      : Layer(spec, context.capacity()), context_(context) {}

  std::string_view route() const override { return kPortableRoute; }

  void run(const Step& step, const Rows& in, Operand& out) override {
    store(step, in);
    const LayerView layer = layer_view(context_, in);
    context_.launch(attend_portably,
                    {dim3(context_.bounds().rows, layer.shape.query_heads), dim3(kPortableThreads)},
                    layer, view_to_fill(out));
  }

  void store(const Step& /*step*/, const Rows& in) override {
    store_rows_portably(context_, layer_view(context_, in));
  }

 private:
  Context& context_;
};

}  // namespace

void store_rows_portably(Context& context, const LayerView& layer) {
  const AttentionShape& shape = layer.shape;
  const int rows = context.bounds().rows;
  context.launch(store_portably, {dim3(rows, shape.kv_heads, 2), dim3(shape.head_size)}, layer);
}

}  // namespace attention

std::unique_ptr<Attention> make_portable_attention(Context& context, const AttentionSpec& spec) {
  return std::make_unique<attention::PortableAttention>(context, spec);
}

}  // namespace lockstep::cuda
