// A KV head's share of a page on the sparse route. It has the parts of the split route's Page, but
// a token's numbers lie together, so that a row reads only the tokens that it picked.
//
//   keys in Q8     [token][index / 64][index / 8 % 4][index / 32 % 2][index % 8]
//   values in Q8   [token][index / 16][index % 8][index / 8 % 2]
//   either in F16  [token][index]
//   scales         [token][group]
//
// Rotated keys are small, and stay as rotated_keys.cuh lays them out.
#pragma once

#include "backends/cuda/attention/page.cuh"

namespace lockstep::cuda::attention {

template <class Dense>
struct TokenPage : Dense {
  using Number = typename Dense::Number;

  static constexpr int kTokenBytes = Dense::kSize * sizeof(Number);

  __device__ static std::byte* numbers(const Place& place, bool values) {
    return place.page + (values ? Dense::kValues : 0) + place.token * kTokenBytes;
  }
  __device__ static Number& number(const Place& place, bool values, int group, unsigned index) {
    const int offset = !Dense::kQ8 ? group * kKvGroup + index
                       : values ? group * kKvGroup + index / 16 * 16 + index % 8 * 2 + index / 8 % 2
                                : group / 2 * 64 + index / 8 * 16 + group % 2 * 8 + index % 8;
    return reinterpret_cast<Number*>(numbers(place, values))[offset];
  }
  __device__ static uint16_t& scale(const Place& place, bool values, int group) {
    std::byte* scales = place.page + (values ? Dense::kValueScales : Dense::kKeyScales);
    return reinterpret_cast<uint16_t*>(scales)[place.token * Dense::kGroups + group];
  }

  __device__ static void store(const Place& place, bool values,
                               const float (&head)[Dense::kGroups]) {
    Dense::template store<TokenPage>(place, values, head);
  }
  __device__ static void copy(const Place& from, const Place& to, bool values) {
    Dense::template copy<TokenPage>(from, to, values);
  }
};

// From eight halves of each of this lane's rows, g and g + 8.
__device__ inline Strip<KvFormat::kF16> strip_of(uint4 upper, uint4 lower) {
  return {{{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}}};
}

// A warp's 16 keys, as in Keys. Lane 4g + t names the places of keys g and g + 8.
template <class Page>
struct GatheredKeys {
  struct alignas(2 * Page::kGroups) Scales {
    half of[Page::kGroups];
  };

  typename Page::Strip strips[Page::kGroups];
  Scales scales[2];

  __device__ void gather(const Place (&places)[2]) {
    const auto piece = [&](int key, int index) {
      return reinterpret_cast<const uint4*>(
          Page::numbers(places[key], false))[4 * index + lane_index() % 4];
    };
#pragma unroll
    for (int i = 0; i < Page::kTokenBytes / 64; ++i) {
      const uint4 upper = piece(0, i);
      const uint4 lower = piece(1, i);
      if constexpr (Page::kQ8) {
        strips[2 * i].codes = {upper.x, upper.y, lower.x, lower.y};
        strips[2 * i + 1].codes = {upper.z, upper.w, lower.z, lower.w};
      } else {
        strips[i] = strip_of(upper, lower);
      }
    }
    if constexpr (Page::kQ8) {
      scales[0] = reinterpret_cast<const Scales&>(Page::scale(places[0], false, 0));
      scales[1] = reinterpret_cast<const Scales&>(Page::scale(places[1], false, 0));
    }
  }

  __device__ float2 scale(int group) const {
    if constexpr (Page::kQ8) {
      return {__half2float(scales[0].of[group]), __half2float(scales[1].of[group])};
    }
    return {1, 1};
  }
};

template <>
struct GatheredKeys<TokenPage<RotatedPage>> : RotatedKeys {
  __device__ void gather(const Place (&places)[2]) {
    const int token = warp_index() * 16 + lane_index() / 4;
    lay(token, places[0]);
    lay(token + 8, places[1]);
  }
};

}  // namespace lockstep::cuda::attention
