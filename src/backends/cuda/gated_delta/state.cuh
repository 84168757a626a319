// A head's state in the registers of a block of the route "fused-gdn".
#pragma once

#include "backends/cuda/gated_delta/layer.cuh"

namespace lockstep::cuda::gated_delta {

inline constexpr int kWarp = 32;
inline constexpr int kThreads = 2 * kSize;

// Four neighbours, moved with one instruction.
struct alignas(16) Quad {
  float at[4];
};

__device__ inline Quad quad(const float* values, int index) {
  return reinterpret_cast<const Quad*>(values)[index];
}

// The calling thread's `mine`, plus the `theirs` of the thread whose index differs by `mask`.
__device__ inline float add_across(float mine, float theirs, int mask) {
  return __fadd_rn(mine, __shfl_xor_sync(~0U, theirs, mask));
}

// A thread's share of the state: 16 keys by 4 values. A warp has all keys of its 16 values, so the
// recurrence needs no barrier between warps.
//
// With s = t / 4 % 8, thread t has the keys of quads s, 8 + s and so on, and the values of quad
// 4 (t / 32) + t % 4. It holds value j ^ s % 4 of that quad in place j, which lets one shuffle
// serve several values' sums. In memory, the threads' n-th keys lie side by side, which
// HeadMemory::place spells out for the other kernels.
class State {
 public:
  // At a step's start. The lines are not worth keeping in the cache.
  __device__ void stream_in(const HeadMemory& memory) {
    const float4* stored = reinterpret_cast<const float4*>(memory.state) + threadIdx.x;
#pragma unroll
    for (int n = 0; n < kKeys; ++n) {
      const float4 values = __ldcs(stored + n * kThreads);
      keys_[n] = {{values.x, values.y, values.z, values.w}};
    }
  }

  __device__ void save(HeadMemory& memory) const {
    Quad* stored = reinterpret_cast<Quad*>(memory.state) + threadIdx.x;
#pragma unroll
    for (int n = 0; n < kKeys; ++n) stored[n * kThreads] = keys_[n];
  }

  // Reads what this thread has saved.
  __device__ void restore(const HeadMemory& memory) {
#pragma unroll
    for (int n = 0; n < kKeys; ++n) keys_[n] = quad(memory.state, n * kThreads + threadIdx.x);
  }

  // The half of a row that leaves the state as it is: finds `change`, and replaces v by S^T q.
  __device__ void probe(const float* q, const float* k, float* v, const Update& row_update,
                        float* change) const {
    const Update update = row_update;
    const float own_v = v[own_value()];
    const Quad by_k = products(k);
    const Quad by_q = products(q);
    // The warp's lower half finishes the sums with k, and its upper half those with q.
    const bool lower = share() < 4;
    const float half_k = sum_in_half(by_k);
    const float half_q = sum_in_half(by_q);
    const float sum = add_across(lower ? half_k : half_q, lower ? half_q : half_k, 16);
    __syncwarp();
    (lower ? change : v)[own_value()] = lower ? update.change(own_v, sum) : sum;
    __syncwarp();
  }

  // The other half, and all of a replay.
  __device__ void apply(float decay, const float* k, const float* change) {
    Quad changes;
#pragma unroll
    for (int j = 0; j < 4; ++j) changes.at[j] = change[own_value() ^ j];
#pragma unroll
    for (int n = 0; n < kKeys; ++n) {
      const float key = quad(k, n / 4 * kShares + share()).at[n % 4];
      for (int j = 0; j < 4; ++j) {
        keys_[n].at[j] = next_state(decay, keys_[n].at[j], key, changes.at[j]);
      }
    }
  }

 private:
  static constexpr int kShares = 8;  // the threads that have the same values
  static constexpr int kKeys = kSize / kShares;

  __device__ static int share() { return threadIdx.x / 4 % kShares; }
  // The value in place 0.
  __device__ static int own_value() {
    return threadIdx.x / kWarp * 16 + threadIdx.x % 4 * 4 + share() % 4;
  }

  // This thread's part of S^T x.
  __device__ Quad products(const float* x) const {
    Quad sums{};
#pragma unroll
    for (int n = 0; n < kKeys; ++n) {
      const float factor = quad(x, n / 4 * kShares + share()).at[n % 4];
      for (int j = 0; j < 4; ++j) sums.at[j] = fmaf(keys_[n].at[j], factor, sums.at[j]);
    }
    return sums;
  }

  // For own_value(), over half a warp.
  __device__ static float sum_in_half(const Quad& sums) {
    return add_across(add_across(sums.at[0], sums.at[2], 8), add_across(sums.at[1], sums.at[3], 8),
                      4);
  }

  Quad keys_[kKeys]{};
};

}  // namespace lockstep::cuda::gated_delta
