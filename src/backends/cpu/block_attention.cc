#include <algorithm>

#include "backends/cpu/ops.h"

namespace lockstep::cpu {
namespace {

class HostBlockAttention final : public HostOp<BlockAttention> {
 public:
  HostBlockAttention(Context& context, const BlockAttentionSpec& spec)
      : HostOp(context), shape_(spec.shape) {
    layers_.resize(spec.layers.size());
    for (size_t i = 0; i < layers_.size(); ++i) {
      RingLayer& layer = layers_[i];
      layer.spec.shape = {shape_.query_heads, shape_.kv_heads, shape_.head_size, false,
                          KvFormat::kF16};
      layer.spec.query_norm = spec.layers[i].query_norm;
      layer.spec.key_norm = spec.layers[i].key_norm;
      layer.spec.frequencies = spec.frequencies;
      layer.window = spec.layers[i].window;
      layer.causal = spec.layers[i].causal;
      layer.rings = map_zeros(context.capacity.slots * shape_.slot_bytes(layer.window));
    }
  }

  void store(const Step& step, const Rows& in) override {
    const int layers = static_cast<int>(layers_.size());
    const auto store_row = [&](const Lane& lane, int end, int row, int layer) {
      if (lane.first_row + end - row > layers_[layer].tokens()) return;
      kernels().store_context(layers_[layer], lane.slot, lane.position + row - lane.first_row,
                              host(in).row(row) + layer * shape_.context_width());
    };
    for (const Lane& lane : step.lanes) {
      for (const Snapshot& snapshot : lane.snapshots) {
        pool().for_each(int64_t{snapshot.rows} * layers, [&](int index, int) {
          store_row(lane, snapshot.rows, lane.first_row + index / layers, index % layers);
        });
        for (const RingLayer& layer : layers_) keep_copy(snapshot, region(layer, lane.slot));
      }
    }
    pool().for_each(int64_t{step.rows()} * layers, [&](int index, int) {
      const int row = index % step.rows();
      const Lane& lane = lane_of(step, row);
      store_row(lane, lane.rows, row, index / step.rows());
    });
  }

  void run(const Step& step, int layer, const Rows& in, Operand& out) override {
    if (step.lanes.empty()) return;
    const int queries = step.lanes.front().rows * (shape_.query_heads / shape_.kv_heads);
    const int blocks = divide_up(queries, QueryBlock::kMaxCount);
    const int size = divide_up(queries, blocks);
    pool().for_each(std::ssize(step.lanes) * shape_.kv_heads * blocks, [&](int index, int) {
      const int first = index % blocks * size;
      const QueryBlock block{&step.lanes[index / blocks / shape_.kv_heads],
                             index / blocks % shape_.kv_heads, first,
                             std::min(size, queries - first)};
      kernels().attend_block(layers_[layer], block, host(in), host(out));
    });
  }

  void list_regions(int slot, std::vector<Region>& regions) const override {
    for (const RingLayer& layer : layers_) regions.push_back(region(layer, slot));
  }

 private:
  Region region(const RingLayer& layer, int slot) const {
    const size_t size = shape_.slot_bytes(layer.window);
    return {layer.rings.get() + slot * size, size};
  }

  BlockAttentionShape shape_;
  std::vector<RingLayer> layers_;
};

}  // namespace

std::unique_ptr<BlockAttention> make_block_attention(Context& context,
                                                     const BlockAttentionSpec& spec) {
  return std::make_unique<HostBlockAttention>(context, spec);
}

}  // namespace lockstep::cpu
