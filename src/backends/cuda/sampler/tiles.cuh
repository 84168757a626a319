// A row of logits is cut into tiles, and one kernel sums up every tile in a few numbers. From
// those, the next kernel can mostly do without reading the row again.
#pragma once

#include <algorithm>
#include <cub/block/block_reduce.cuh>

#include "backends/cuda/activations.cuh"
#include "backends/cuda/sampler/slots.cuh"

namespace lockstep::cuda::sampler {

inline constexpr int kTileThreads = 256;
inline constexpr int kTileTokens = 2048;
// Runs of this many ids are dealt to the tiles in turn. Common tokens have neighbouring ids, and
// the summaries tell the most when the likely tokens lie in different tiles.
inline constexpr int kRun = 32;

// A value and its token as one integer, which orders them as the op does: by value, then lower ids
// first. No two tokens have the same key, and none has zero.
using Key = unsigned long long;
inline constexpr int kTokenBits = 28;
inline constexpr int kKeyBits = 32 + kTokenBits;
inline constexpr Token kLastToken = (1 << kTokenBits) - 1;

__device__ inline Key make_key(float value, Token token) {
  const uint32_t bits = __float_as_uint(__fadd_rn(value, 0));  // -0 becomes 0
  return Key{bits >> 31 ? ~bits : bits | 0x80000000} << kTokenBits | (kLastToken - token);
}
__device__ inline Token token_of(Key key) { return kLastToken - Token(key & kLastToken); }
__device__ inline float value_of(Key key) {
  const auto bits = uint32_t(key >> kTokenBits);
  return __uint_as_float(bits >> 31 ? bits & 0x7FFFFFFF : ~bits);
}

// The probability of a value, relative to that of the largest.
__device__ inline float weight(float value, float largest) {
  return __expf(value - fmaxf(largest, -kLargest));
}

__device__ inline float gumbel(uint64_t noise, Token token) {
  return -logf(-log1pf(-noise_uniform(noise, token)));
}

// The key of z + gumbel.
__device__ inline Key add_noise(Key key, uint64_t noise) {
  const Token token = token_of(key);
  return make_key(__fadd_rn(value_of(key), gumbel(noise, token)), token);
}

// The denominator of a softmax.
struct Mass {
  float largest = -kInfinity;
  float sum = 0;  // of weights

  __device__ friend Mass operator+(const Mass& a, const Mass& b) {
    const float largest = fmaxf(a.largest, b.largest);
    return {largest, fmaf(a.sum, weight(a.largest, largest), b.sum * weight(b.largest, largest))};
  }

  __device__ float logprob(float logit) const {
    return logit == -kInfinity ? logit : logit - largest - logf(sum);
  }
};

// The weights that decide whether top_p keeps a token.
struct Shares {
  float above = 0;  // of the larger tokens
  float total = 0;  // of all that top_k keeps

  __device__ friend Shares operator+(const Shares& a, const Shares& b) {
    return {a.above + b.above, a.total + b.total};
  }
  __device__ bool within(float top_p) const { return top_p >= 1 || above < top_p * total; }
};

// The two largest keys of a set, or zeros where it has fewer.
struct Leaders {
  Key first = 0;
  Key second = 0;

  __device__ friend Leaders operator+(const Leaders& a, const Leaders& b) {
    return a.first > b.first ? Leaders{a.first, max(a.second, b.first)}
                             : Leaders{b.first, max(b.second, a.first)};
  }
};

// With tiles to spare, few of them hold more than one of the largest tokens.
constexpr int count_tiles(const SamplerShape& shape) {
  return std::max(divide_up(shape.logits, kTileTokens), 2 * kFewTokens);
}

// The logits of a step's outputs.
struct TiledRows {
  SamplerShape shape;
  int tile_count;  // in a row
  RowsView logits;

  // The id at a place in a tile. It may lie past the row's end.
  __device__ Token token_at(int tile, unsigned place) const {
    return (place / kRun * tile_count + tile) * kRun + place % kRun;
  }
};

struct Sum {
  template <class T>
  __device__ T operator()(const T& a, const T& b) const {
    return a + b;
  }
};

struct Larger {
  __device__ Key operator()(Key a, Key b) const { return max(a, b); }
};

// Combines the values of the block's first `count` threads in a fixed order, and gives every thread
// the result. It is also a barrier.
template <int kThreads, class T, class Combine>
__device__ T reduce(const T& value, Combine combine, int count = kThreads) {
  using Reduce = cub::BlockReduce<T, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  __shared__ cub::Uninitialized<T> result;
  const T total = Reduce(storage).Reduce(value, combine, count);
  if (threadIdx.x == 0) result.Alias() = total;
  __syncthreads();
  return result.Alias();
}

// Whether this block is the last of `blocks` to call. That one sees, through volatile loads, what
// the others wrote before they called. The counter starts at zero, and ends there.
__device__ inline bool arrives_last(unsigned* counter, int blocks) {
  __syncthreads();
  if (blocks == 1) return true;
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(counter, blocks - 1) == blocks - 1;
    __threadfence();
  }
  return __syncthreads_or(last);
}

// The ids and values that one thread of a tile holds.
class TileShare {
 public:
  __device__ TileShare(const TiledRows& rows, const float* logits)
      : first_(rows.token_at(blockIdx.x, threadIdx.x)),
        stride_(rows.token_at(0, kTileThreads)),
        tokens_(rows.shape.tokens) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values_[i] = token(i) < rows.shape.logits ? logits[token(i)] : -kInfinity;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) values_[i] = clean(values_[i]);
  }

  __device__ void adjust(const Adjustment& adjustment) {
    Token tokens[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) tokens[i] = min(token(i), tokens_ - 1);
    adjustment.apply(tokens, values_);
  }

  // These three give the result for the whole tile.

  __device__ Mass mass() const {
    Mass mass;
#pragma unroll
    for (int i = 0; i < kCount; ++i) mass.largest = fmaxf(mass.largest, values_[i]);
#pragma unroll
    for (int i = 0; i < kCount; ++i) mass.sum += weight(values_[i], mass.largest);
    return reduce<kTileThreads>(mass, Sum{});
  }

  __device__ Leaders leaders() const {
    Leaders leaders;
    for_each_key([&](Key key) { leaders = leaders + Leaders{key}; });
    return reduce<kTileThreads>(leaders, Sum{});
  }

  __device__ Key winner(uint64_t noise) const {
    Key winner = 0;
    for_each_key([&](Key key) { winner = max(winner, add_noise(key, noise)); });
    return reduce<kTileThreads>(winner, Larger{});
  }

 private:
  static constexpr int kCount = kTileTokens / kTileThreads;

  __device__ Token token(int i) const { return first_ + i * stride_; }

  template <class Visit>
  __device__ void for_each_key(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (token(i) < tokens_) visit(make_key(values_[i], token(i)));
    }
  }

  Token first_;
  int stride_;
  int tokens_;
  float values_[kCount];
};

}  // namespace lockstep::cuda::sampler
