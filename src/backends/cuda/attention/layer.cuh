// What both routes share: a layer's memory, and the arithmetic on one value of a head.
//
// Products and sums are spelled with intrinsics where several kernels must agree to the bit, since
// the compiler may fuse plain ones differently in each.
#pragma once

#include <cuda_fp16.h>

#include <numbers>

#include "backends/cuda/activations.cuh"
#include "backends/cuda/context.h"
#include "ops/kv_cache.h"

namespace lockstep::cuda::attention {

inline constexpr int kMaxHeadSize = 256;

// The norm and rotation of a head. The default leaves it as it is.
struct Transform {
  const float* gain = nullptr;
  float epsilon = 0;
  const float* frequencies = nullptr;
  int pairs = 0;
  float rotation_gain = 1;
  bool hadamard = false;  // then follows, for rotated keys

  __device__ bool turns(int index) const { return index < 2 * pairs; }
  __device__ int partner(int index) const { return index < pairs ? index + pairs : index - pairs; }

  struct Constants {
    float gain, partner_gain, frequency;
  };

  __device__ Constants constants(int index) const {
    return {gain != nullptr ? gain[index] : 1,
            gain != nullptr && turns(index) ? gain[partner(index)] : 1,
            turns(index) ? frequencies[min(index, partner(index))] : 0};
  }

  // Value `index` becomes norm_factor() x (x[index] x weights.x + x[partner] x weights.y).
  __device__ float2 weights(int index, const Constants& constants, int position) const {
    if (!turns(index)) return {constants.gain, 0};
    const float angle = __fmul_rn(float(position), constants.frequency);
    // Whole turns come off in FP64. sincosf would need local memory for angles this large.
    const double turns = __dmul_rn(angle, std::numbers::inv_pi / 2);
    float sine, cosine;
    sincospif(2 * float(__dsub_rn(turns, rint(turns))), &sine, &cosine);
    return {constants.gain * rotation_gain * cosine,
            constants.partner_gain * rotation_gain * (index < pairs ? -sine : sine)};
  }

  __device__ float norm_factor(float squares, int size) const {
    return gain != nullptr ? rsqrtf(__fmaf_rn(squares, 1.0F / size, epsilon)) : 1;
  }
};

__device__ inline float transformed(float own, float partner, float2 weights, float norm_factor) {
  return __fmul_rn(__fmaf_rn(own, weights.x, __fmul_rn(partner, weights.y)), norm_factor);
}

__device__ inline half clamped_half(float value) {
  return __float2half(fminf(fmaxf(value, -65504.0F), 65504.0F));
}

// A division with one step of refinement. It is exact where the quotient is a float, and has none
// of the branches for extreme exponents that would keep several from running side by side.
__device__ inline float quotient(float a, float b) {
  const float inverse = __fdividef(1, b);
  const float estimate = __fmul_rn(a, inverse);
  return __fmaf_rn(__fmaf_rn(-estimate, b, a), inverse, estimate);
}

__device__ inline half q8_scale(float largest) { return __float2half(quotient(largest, 127)); }

__device__ inline int q8_code(float value, half scale) {
  const float step = __half2float(scale);
  const int code = __float2int_rn(fminf(fmaxf(quotient(value, step), -127.0F), 127.0F));
  return step == 0 ? 0 : code;
}

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// The rows of a path that lie off the trunk.
constexpr RowSet off_trunk(RowSet path) { return (path + 2) & path; }

__device__ inline int depth_on(RowSet path, int row) { return __popc(path << (31 - row)); }

// The last position whose key a row of the step meets.
__device__ inline int horizon(const DeviceStep& step, int row, bool causal) {
  if (!causal) {
    const DeviceLane& lane = step.lanes[step.rows[row].lane];
    if (!lane.replying) return lane.position + lane.rows - 1;
  }
  return step.rows[row].position;
}

// A token of one KV head's share of a page.
struct Place {
  std::byte* page;
  int token;
};

struct LayerView {
  AttentionShape shape;
  Transform query_transform;
  Transform key_transform;
  DeviceStep step;
  RowsView in;
  std::byte* cache;
  std::byte* logs;  // a page for each slot, whose token i is its lane's row i
  int head_bytes;   // one KV head's share of a page, whose layout is the route's own

  __device__ const float* query(int row, int head) const {
    return in.row(row) + head * shape.query_stride();
  }
  __device__ const float* gate(int row, int head) const {
    return query(row, head) + shape.head_size;
  }
  __device__ const float* key(int row, int kv_head) const {
    return query(row, shape.query_heads) + kv_head * shape.head_size;
  }
  __device__ const float* value(int row, int kv_head) const {
    return key(row, shape.kv_heads + kv_head);
  }
  // `entry` counts in DeviceStep::pages.
  __device__ std::byte* page(int entry, int kv_head) const {
    return cache + (size_t(step.pages[entry]) * shape.kv_heads + kv_head) * head_bytes;
  }
  __device__ std::byte* log(int slot, int kv_head) const {
    return logs + (size_t(slot) * shape.kv_heads + kv_head) * head_bytes;
  }

  __device__ Place cached(int first_page, int position, int kv_head) const {
    return {page(first_page + position / kPageTokens, kv_head), position % kPageTokens};
  }
  // Where a row of the step goes. `index` counts in its lane.
  __device__ Place destination(const DeviceLane& lane, int index, int kv_head) const {
    return index < lane.tree.trunk(lane.rows)
               ? cached(lane.first_page, lane.position + index, kv_head)
               : Place{log(lane.slot, kv_head), index};
  }

  // Calls copy(from, to) for row `index`'s part of the accepted drafts that were logged. That part
  // includes the token which the row itself may then overwrite, so rows need not wait for others.
  template <class Copy>
  __device__ void commit(const DeviceLane& lane, int index, int kv_head, const Copy& copy) const {
    const int root_position = lane.position - 1 - __popc(lane.accepted);
    for (int row = index; row < kMaxTreeRows; row += lane.rows) {
      if ((off_trunk(lane.accepted) >> row & 1) == 0) continue;
      copy(Place{log(lane.slot, kv_head), row},
           cached(lane.first_page, root_position + depth_on(lane.accepted, row), kv_head));
    }
  }
};

// The base of both routes.
class Layer : public Attention, public KvCache {
 public:
  Layer(const AttentionSpec& spec, const Capacity& capacity)
      : shape_(spec.shape),
        query_epsilon_(spec.query_norm.epsilon),
        key_epsilon_(spec.key_norm.epsilon),
        rotation_gain_(spec.rotation_gain),
        query_gain_(spec.query_norm.gain),
        key_gain_(spec.key_norm.gain),
        frequencies_(spec.frequencies),
        cache_(shape_.page_bytes() * capacity.pages),
        logs_(shape_.log_bytes(capacity.drafts) * capacity.slots) {
    check_format(shape_);
  }

  void save_page(int32_t page, std::span<std::byte> to) const override {
    cuda::copy(to.data(), start_of(page), to.size());
  }
  void restore_page(int32_t page, std::span<const std::byte> from) override {
    cuda::copy(start_of(page), from.data(), from.size());
  }

  LayerView layer_view(const Context& context, const Rows& in) const {
    const int pairs = int(frequencies_.size());
    const bool hadamard = shape_.format == KvFormat::kK3V8;
    return {
        shape_,
        {query_gain_.data(), query_epsilon_, frequencies_.data(), pairs, rotation_gain_, hadamard},
        {key_gain_.data(), key_epsilon_, frequencies_.data(), pairs, rotation_gain_, hadamard},
        context.step(),
        cuda::view(in),
        cache_.data(),
        logs_.data(),
        int(shape_.page_bytes() / shape_.kv_heads)};
  }

 private:
  std::byte* start_of(int32_t page) const { return cache_.data() + page * shape_.page_bytes(); }

  AttentionShape shape_;
  float query_epsilon_;
  float key_epsilon_;
  float rotation_gain_;
  DeviceArray<float> query_gain_;
  DeviceArray<float> key_gain_;
  DeviceArray<float> frequencies_;
  DeviceArray<std::byte> cache_;
  DeviceArray<std::byte> logs_;
};

}  // namespace lockstep::cuda::attention
