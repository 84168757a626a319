// What the Gated DeltaNet kernels share.
#pragma once

#include <array>

#include "backends/cuda/activations.cuh"
#include "backends/cuda/context.h"
#include "ops/gated_delta.h"

namespace lockstep::cuda::gated_delta {

inline constexpr int kSize = GatedDeltaShape::kHeadSize;
inline constexpr int kPast = GatedDeltaShape::kConvTaps - 1;

// The runs of kSize inputs that a value head reads. All but z pass through the convolution.
enum Part { kQ, kK, kV, kZ, kParts };

// What a slot keeps for one value head.
struct alignas(16) HeadMemory {
  float state[kSize * kSize];       // at place(key, value)
  float history[kZ][kPast][kSize];  // oldest first

  // The order in which the threads of "fused-gdn" hold the state (state.cuh).
  __device__ static constexpr int place(int key, int value) {
    const int share = key >> 2 & 7;
    const int thread = (value >> 4) * 32 + share * 4 + (value >> 2 & 3);
    return ((key >> 5) * 4 + (key & 3)) * 8 * kSize + thread * 4 + ((value ^ share) & 3);
  }

  __device__ void set_history(int part, int index, float3 past) {
    history[part][0][index] = past.x;
    history[part][1][index] = past.y;
    history[part][2][index] = past.z;
  }
};
static_assert(sizeof(HeadMemory) == GatedDeltaShape{1, 1}.slot_bytes());

// What a draft does to a HeadMemory, as it was computed, so that a replay has no sum to take.
struct alignas(16) Transition {
  float k[kSize];  // not normalised
  float change[kSize];
  float inputs[kZ][kSize];  // of the convolution
  float decay;
};
static_assert(sizeof(Transition) == GatedDeltaShape{1, 1}.log_bytes(1));

__device__ inline int first_of(RowSet rows) { return __ffs(rows) - 1; }
__device__ inline int last_of(RowSet rows) { return 31 - __clz(rows); }

struct Layer {
  GatedDeltaShape shape;
  const float4* conv;
  const float* decay;
  const float* decay_bias;
  const float* gain;
  float epsilon;
  HeadMemory* memories;  // [slot][value head]
  Transition* logs;      // [slot][value head][draft]
  int drafts;

  __device__ HeadMemory& memory(int slot, int head) const {
    return memories[slot * shape.value_heads + head];
  }

  Region region(int slot) const {
    return std::as_writable_bytes(
        std::span(memories + size_t(slot) * shape.value_heads, shape.value_heads));
  }

  // Row r of a reply is entry r - 1.
  __device__ Transition* log(int slot, int head) const {
    return logs + (slot * shape.value_heads + head) * drafts;
  }

  // Where a part's last inputs lie, oldest first, once the logged `path` has followed the slot's
  // own.
  __device__ std::array<const float*, kPast> history(int slot, int head, RowSet path,
                                                     int part) const {
    std::array<const float*, kPast> past;
    int kept = kPast;
#pragma unroll
    for (int tap = kPast - 1; tap >= 0; --tap) {
      if (path != 0) {
        past[tap] = log(slot, head)[last_of(path) - 1].inputs[part];
        path ^= RowSet{1} << last_of(path);
      } else {
        past[tap] = memory(slot, head).history[part][--kept];
      }
    }
    return past;
  }

  // Number `member` of the value heads that read a key head.
  __device__ int value_head(int key_head, int member) const {
    return shape.grouped ? key_head * members() + member : member * shape.key_heads + key_head;
  }
  __device__ int members() const { return shape.value_heads / shape.key_heads; }

  // Where a value head's inputs lie in a row.
  __device__ int column(int part, int head) const {
    return kSize * (part < kV ? part * shape.key_heads + shape.key_head_of(head)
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
__device__ inline float silu_or_sigmoid(float x, bool takes_sigmoid) {
  return __fmul_rn(takes_sigmoid ? 1 : x, sigmoid(x));
}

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

__device__ inline float convolve(float4 taps, float3 past, float m) {
  return fmaf(taps.w, m, fmaf(taps.z, past.z, fmaf(taps.y, past.y, __fmul_rn(taps.x, past.x))));
}

__device__ inline float next_state(float decay, float old, float k, float change) {
  return fmaf(k, change, __fmul_rn(decay, old));
}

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
  __device__ float output(float state_dot_q, float change) const {
    return fmaf(k_dot_q, change, decay * state_dot_q);
  }
};

// For a step of replies.
void launch_fused(Context& context, const Layer& layer, RowsView in, const OperandView& out);

}  // namespace lockstep::cuda::gated_delta
