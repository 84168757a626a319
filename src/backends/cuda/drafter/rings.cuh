// What both routes of BlockAttention share: the rings, and who sees what.
#pragma once

#include <vector>

#include "backends/cuda/attention/layer.cuh"
#include "ops/block_attention.h"

namespace lockstep::cuda::drafter {

// A layer's rings lie as [slot][KV head][position % tokens]. An entry is a key, then its value.
struct RingLayer {
  BlockAttentionShape shape;
  attention::Transform query_transform;
  attention::Transform key_transform;
  int window;
  bool causal;
  int tokens;
  half* entries;

  __device__ half* ring(int slot, int kv_head) const {
    return entries + (size_t(slot) * shape.kv_heads + kv_head) * tokens * 2 * shape.head_size;
  }
  __device__ half* entry(int slot, int kv_head, int position) const {
    return ring(slot, kv_head) + size_t(position % tokens) * 2 * shape.head_size;
  }

  // The row at `position` sees the positions from first_seen() up to end_seen().
  __device__ int first_seen(int position) const { return max(position - window + 1, 0); }
  __device__ int end_seen(const DeviceLane& lane, int position) const {
    return min(lane.position + lane.rows, position + (causal ? 1 : window));
  }
};

// The base of both routes.
class Rings : public BlockAttention {
 public:
  Rings(Context& context, const BlockAttentionSpec& spec);

  void store(const Step& step, const Rows& in) final;
  void list_regions(int slot, std::vector<Region>& regions) const final;

 protected:
  Context& context() const { return context_; }
  const std::vector<RingLayer>& layers() const { return layers_; }

 private:
  attention::Transform keep_transform(const Norm& norm);
  Region region(size_t layer, int slot) const;

  Context& context_;
  DeviceArray<float> frequencies_;
  std::vector<DeviceArray<float>> gains_;
  std::vector<DeviceArray<std::byte>> rings_;
  std::vector<RingLayer> layers_;
  DeviceArray<RingLayer> device_layers_;
};

std::unique_ptr<BlockAttention> make_tiled_attention(Context& context,
                                                     const BlockAttentionSpec& spec);

}  // namespace lockstep::cuda::drafter
