// A page's keys in K3V8 (ops/rotated_keys.h), laid out for the split route.
//
// A lane's eight codes in a strip's row make a word of nibbles, which selects levels in byte
// permutes. Six words are stored for the eight groups: the top bits of three words' nibbles spell
// one of the last two groups.
//
//   words    [token / 16][word / 2][token % 8][index / 8 % 4][token / 8 % 2][word % 2]
//   gammas   [token / 16][token % 8][token / 8 % 2]
#pragma once

#include "backends/cuda/attention/strip.cuh"
#include "ops/rotated_keys.h"

namespace lockstep::cuda::attention {

// Operands are the levels times kUnit. So a key's scale is about the size of its values, and both
// lie well within FP16's range.
struct LevelStrip {
  static constexpr float kUnit = 16;

  uint32_t upper, lower;  // rows g and g + 8

  __device__ uint4 operand(int step) const {
    const uint2 first = levels(upper >> 16 * step);
    const uint2 second = levels(lower >> 16 * step);
    return {first.x, second.x, first.y, second.y};
  }

 private:
  // For a value in FP16's normal range.
  static constexpr uint32_t half_bits(float value) {
    const uint32_t sign = value < 0 ? 0x8000 : 0;
    float magnitude = value < 0 ? -value : value;
    uint32_t exponent = 25;
    for (; magnitude < 1024; magnitude *= 2) --exponent;
    return sign | ((exponent << 10) + uint32_t(magnitude + 0.5F) - 1024);
  }

  // The same byte of four levels, from code `first` on.
  static constexpr uint32_t table(int byte, int first) {
    uint32_t bytes = 0;
    for (int i = 0; i < 4; ++i) {
      bytes |= (half_bits(kUnit * rotated_keys::level(first + i)) >> 8 * byte & 0xFF) << 8 * i;
    }
    return bytes;
  }

  // Of the four lowest nibbles.
  __device__ static uint2 levels(uint32_t codes) {
    constexpr uint32_t kTables[] = {table(0, 0), table(0, 4), table(1, 0), table(1, 4)};
    const uint32_t low = permute(kTables[0], kTables[1], codes);
    const uint32_t high = permute(kTables[2], kTables[3], codes);
    return {permute(low, high, 0x5140), permute(low, high, 0x7362)};
  }
};

// A warp's 16 keys of a page, as in Keys. The static functions write a page.
class RotatedKeys {
  static constexpr int kGroups = rotated_keys::kSize / kKvGroup;
  static constexpr int kWords = 6;
  static constexpr int kGammas = kPageTokens * rotated_keys::kCodeBytes;

 public:
  static constexpr int kBytes = kPageTokens * kRotatedKeyBytes;

  LevelStrip strips[kGroups];

  __device__ void load(const std::byte* page) {
    uint32_t upper[kWords], lower[kWords];
#pragma unroll
    for (int i = 0; i < kWords; i += 2) {
      const uint4 both = reinterpret_cast<const uint4*>(
          page)[(warp_index() * kWords + i) / 2 * kWarpSize + lane_index()];
      upper[i] = both.x;
      upper[i + 1] = both.y;
      lower[i] = both.z;
      lower[i + 1] = both.w;
    }
    gammas_ = reinterpret_cast<const float2*>(page + kGammas)[threadIdx.x / 4];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      strips[group] = {codes_of(upper, group), codes_of(lower, group)};
    }
  }

  // Replaces a token with one from another page.
  __device__ void lay(int token, const Place& from) {
    if (token / 16 != warp_index() || token % 8 != lane_index() / 4) return;
    const bool lower = token % 16 >= 8;
    uint32_t words[kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = word(from, lane_index() % 4, i);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const uint32_t codes = codes_of(words, group);
      strips[group] = {lower ? strips[group].upper : codes, lower ? codes : strips[group].lower};
    }
    const float own = gamma(from);
    gammas_ = {lower ? gammas_.x : own, lower ? own : gammas_.y};
  }

  __device__ float2 scale(int /*group*/) const {
    return {gammas_.x / LevelStrip::kUnit, gammas_.y / LevelStrip::kUnit};
  }

  // A warp stores a rotated key. Lane l has value l of each group, and lane 8t + i stores word i.
  __device__ static void store(const Place& place, const float (&key)[kGroups]) {
    const int nibble = lane_index() % 8;
    float squares = 0;
#pragma unroll
    for (const float value : key) squares = __fmaf_rn(value, value, squares);
    const float length = sqrtf(sum_in_warp(squares));
    uint32_t codes[kGroups];
    float level_squares = 0;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      codes[group] = rotated_keys::code_of(key[group], length);
      const float level = rotated_keys::level(codes[group]);
      level_squares = __fmaf_rn(level, level, level_squares);
    }
    const float length_of_levels = sqrtf(sum_in_warp(level_squares));
    uint32_t own = 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      uint32_t bits = (codes[i] | (codes[kWords + i / 3] >> i % 3 & 1) << 3) << 4 * nibble;
#pragma unroll
      for (int distance = 1; distance < 8; distance *= 2) {
        bits |= __shfl_xor_sync(kWholeWarp, bits, distance);
      }
      if (nibble == i) own = bits;
    }
    if (nibble < kWords) word(place, lane_index() / 8, nibble) = own;
    if (lane_index() == 0) gamma(place) = rotated_keys::gamma_of(length, length_of_levels);
  }

  // A warp copies a key. Each thread reads just what it would write in store().
  __device__ static void copy(const Place& from, const Place& to) {
    if (const int i = lane_index() % 8; i < kWords) {
      word(to, lane_index() / 8, i) = word(from, lane_index() / 8, i);
    }
    if (lane_index() == 0) gamma(to) = gamma(from);
  }

 private:
  // Word `index` of the lanes that are `in_quad` in theirs.
  __device__ static uint32_t& word(const Place& place, int in_quad, unsigned index) {
    const unsigned token = place.token;
    const int piece = (token / 16 * kWords + index) / 2 * kWarpSize + token % 8 * 4 + in_quad;
    return reinterpret_cast<uint32_t*>(place.page)[piece * 4 + token / 8 % 2 * 2 + index % 2];
  }

  __device__ static float& gamma(const Place& place) {
    const unsigned token = place.token;
    auto* gammas = reinterpret_cast<float*>(place.page + kGammas);
    return gammas[(token / 16 * 8 + token % 8) * 2 + token / 8 % 2];
  }

  __device__ static uint32_t codes_of(const uint32_t (&words)[kWords], int group) {
    if (group < kWords) return words[group] & 0x77777777;
    const int first = (group - kWords) * 3;
    return (words[first] >> 3 & 0x11111111) | (words[first + 1] >> 2 & 0x22222222) |
           (words[first + 2] >> 1 & 0x44444444);
  }

  float2 gammas_;  // of this lane's keys g and g + 8
};

}  // namespace lockstep::cuda::attention
