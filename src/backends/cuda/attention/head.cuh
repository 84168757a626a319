// The norm and rotation of a head by one warp. Lane l has value l of each group of 32.
//
// The work comes in three stages, so that a kernel can do the first before it waits for the
// projection, and have the loads of several heads in flight together.
#pragma once

#include "backends/cuda/attention/page.cuh"
#include "backends/cuda/hadamard.cuh"

namespace lockstep::cuda::attention {

template <int kGroups>
class HeadTransformer {
 public:
  struct Input {
    float own[kGroups];
    float partners[kGroups];
  };

  // Reads only constants.
  __device__ HeadTransformer(const Transform& transform, int position) : transform_(transform) {
    Transform::Constants constants[kGroups];
#pragma unroll
    for (int i = 0; i < kGroups; ++i) constants[i] = transform.constants(index(i));
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      weights_[i] = transform.weights(index(i), constants[i], position);
    }
  }

  __device__ Input load(const float* x) const {
    Input input;
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      input.own[i] = x[index(i)];
      input.partners[i] = transform_.turns(index(i)) ? x[transform_.partner(index(i))] : 0;
    }
    return input;
  }

  __device__ void apply(const Input& input, float (&head)[kGroups]) const {
    float squares = 0;
#pragma unroll
    for (const float value : input.own) squares = __fmaf_rn(value, value, squares);
    const float factor = transform_.norm_factor(sum_in_warp(squares), kGroups * kKvGroup);
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      head[i] = transformed(input.own[i], input.partners[i], weights_[i], factor);
    }
    if constexpr (kGroups * kKvGroup == hadamard::kSize) {
      if (transform_.hadamard) rotate_in_warp(head);
    }
  }

  __device__ static int index(int group) { return group * kKvGroup + lane_index(); }

 private:
  Transform transform_;
  float2 weights_[kGroups];
};

// Writes a query as the walkers multiply it: scores come out in powers of two.
template <int kGroups>
__device__ void store_query(const HeadTransformer<kGroups>& transformer,
                            const typename HeadTransformer<kGroups>::Input& input, half* query) {
  const float scale = std::numbers::log2e_v<float> / sqrtf(float(kGroups * kKvGroup));
  float head[kGroups];
  transformer.apply(input, head);
#pragma unroll
  for (int i = 0; i < kGroups; ++i) query[transformer.index(i)] = clamped_half(head[i] * scale);
}

// The same transform, but the compiler knows whether it ends in the Hadamard transform.
template <class Page>
__device__ Transform for_page(Transform transform) {
  transform.hadamard = Page::kRotated;
  return transform;
}

// Puts a row's key or value for one KV head into a page.
template <class Page>
class CacheWriter {
 public:
  using Transformer = HeadTransformer<Page::kGroups>;

  __device__ CacheWriter(const LayerView& layer, int row, int position, const Place& place,
                         int kv_head, bool values)
      : transformer_(values ? Transform{} : for_page<Page>(layer.key_transform), position),
        source_(values ? layer.value(row, kv_head) : layer.key(row, kv_head)),
        place_(place),
        values_(values) {}

  __device__ typename Transformer::Input load() const { return transformer_.load(source_); }

  __device__ void store(const typename Transformer::Input& input) const {
    float head[Page::kGroups];
    transformer_.apply(input, head);
    Page::store(place_, values_, head);
  }

 private:
  Transformer transformer_;
  const float* source_;
  Place place_;
  bool values_;
};

}  // namespace lockstep::cuda::attention
