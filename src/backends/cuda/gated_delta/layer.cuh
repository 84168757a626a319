// What the Gated DeltaNet kernels share. Each gives one block to a value head of a lane.
#pragma once

#include "backends/cuda/activations.cuh"
#include "backends/cuda/context.h"
#include "ops/gated_delta.h"

namespace lockstep::cuda::gated_delta {

inline constexpr int kSize = GatedDeltaShape::kHeadSize;

// The runs of kSize inputs that a value head reads. All but z pass through the convolution.
enum Part { kQ, kK, kV, kZ, kParts };

// What a slot keeps for one value head.
struct alignas(16) HeadMemory {
  float state[kSize * kSize];                                // in the kernel's own order
  float history[kZ][GatedDeltaShape::kConvTaps - 1][kSize];  // oldest first
};
static_assert(sizeof(HeadMemory) == GatedDeltaShape{1, 1}.slot_bytes());

struct Layer {
  GatedDeltaShape shape;
  const float4* conv;
  const float* decay;
  const float* decay_bias;
  const float* gain;
  float epsilon;
  HeadMemory* memories;  // [slot][value head]

  __device__ HeadMemory& memory(int slot, int head) const {
    return memories[slot * shape.value_heads + head];
  }

  // Where a head's inputs lie in a row.
  __device__ int column(int part, int head) const {
    return kSize * (part < kV ? part * shape.key_heads + head % shape.key_heads
                              : 2 * shape.key_heads + (part - kV) * shape.value_heads + head);
  }
  __device__ int a_column(int head) const {
    return shape.conv_channels() + shape.output_width() + head;
  }
  __device__ int b_column(int head) const { return a_column(head) + shape.value_heads; }
};

// The arithmetic of these kernels spells out every rounding, so that the compiler cannot fuse a
// product and a sum in one copy of an unrolled loop and leave them apart in another.

__device__ inline float sigmoid(float x) { return __fdividef(1, __fadd_rn(1, __expf(-x))); }
__device__ inline float silu(float x) { return __fmul_rn(x, sigmoid(x)); }

// What normalises a q or k whose squares have this sum.
__device__ inline float key_scale(float squares) { return rsqrtf(__fadd_rn(squares, 1e-6F)); }
__device__ inline float query_scale(float squares) {
  return rsqrtf(__fadd_rn(squares, 1e-6F) * kSize);
}
__device__ inline float output_scale(float squares, float epsilon) {
  return rsqrtf(fmaf(squares, 1.0F / kSize, epsilon));
}

// The share of a head's state that outlives a row.
class DecayGate {
 public:
  DecayGate() = default;
  __device__ DecayGate(const Layer& layer, int head)
      : rate_(layer.decay[head]), bias_(layer.decay_bias[head]) {}

  __device__ float operator()(float a) const {
    const float x = a + bias_;
    return expf(rate_ * __fadd_rn(fmaxf(x, 0), log1pf(expf(-fabsf(x)))));
  }

 private:
  float rate_;
  float bias_;
};

// One channel of the convolution, as a window that slides over a lane's rows.
class Convolution {
 public:
  Convolution() = default;
  __device__ Convolution(const Layer& layer, const DeviceLane& lane, int head, int part, int index)
      : taps_(layer.conv[layer.column(part, head) + index]) {
    if (lane.position == 0) return;
    const auto& history = layer.memory(lane.slot, head).history[part];
    past_ = {history[0][index], history[1][index], history[2][index]};
  }

  __device__ float next(float m) {
    const float sum =
        fmaf(taps_.w, m, fmaf(taps_.z, past_.z, fmaf(taps_.y, past_.y, taps_.x * past_.x)));
    past_ = {past_.y, past_.z, m};
    return sum;
  }

  __device__ void save(HeadMemory& memory, int part, int index) const {
    memory.history[part][0][index] = past_.x;
    memory.history[part][1][index] = past_.y;
    memory.history[part][2][index] = past_.z;
  }

 private:
  float4 taps_{};
  float3 past_{};
};

// One row's step of the recurrence, in terms of a q and a k that are not yet normalised. Both
// products with the state use the old S, so that one pass over it gives them:
//
//   S' = decay S + k change^T        S'^T q = decay S^T q + (k.q) change
struct alignas(16) Update {
  float decay;
  float beta;
  float key_scale;
  float k_dot_q;

  __device__ float change(float v, float state_dot_k) const {
    return __fmul_rn(beta * key_scale, fmaf(-decay * key_scale, state_dot_k, v));
  }
  __device__ float state(float old, float k, float change) const {
    return fmaf(k, change, decay * old);
  }
  __device__ float output(float state_dot_q, float change) const {
    return fmaf(k_dot_q, change, decay * state_dot_q);
  }
};

// One block for each head (x) of each lane (y).
inline Grid grid(const Context& context, const Layer& layer, int threads) {
  return {dim3(layer.shape.value_heads, context.bounds().lanes), dim3(threads)};
}

void launch_fused(Context& context, const Layer& layer, RowsView in, const OperandView& out);

}  // namespace lockstep::cuda::gated_delta
