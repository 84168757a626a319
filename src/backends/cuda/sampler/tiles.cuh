// The sampler's first kernel cuts each row into tiles, and sums up every tile in a few numbers.
// From those, the second kernel can mostly draw without reading the row again.
#pragma once

#include <cub/block/block_reduce.cuh>
#include <limits>

#include "backends/cuda/activations.cuh"
#include "backends/cuda/device_step.h"
#include "backends/cuda/overlap.cuh"
#include "ops/sampler.h"

namespace lockstep::cuda::sampler {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLargest = std::numeric_limits<float>::max();

inline constexpr int kTileThreads = 256;
inline constexpr int kTileTokens = 2048;
// Runs of this many ids are dealt to the tiles in turn. Common tokens have neighbouring ids, and
// the summaries tell the most when the likely tokens lie in different tiles.
inline constexpr int kRun = 32;

// The largest top_k that is served by ranking its tokens.
inline constexpr int kFewTokens = 64;
static_assert(kMaxTopLogprobs <= kFewTokens);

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

// NaN becomes -infinity, and infinity the largest number, so that differences are defined.
__device__ inline float clean(float value) { return fminf(fmaxf(value, -kInfinity), kLargest); }

// The probability of a value, relative to that of the largest.
__device__ inline float weight(float value, float largest) {
  return __expf(value - fmaxf(largest, -kLargest));
}

// The key of z + gumbel.
__device__ inline Key add_noise(Key key, uint64_t noise) {
  const Token token = token_of(key);
  const float gumbel = -logf(-log1pf(-noise_uniform(noise, token)));
  return make_key(__fadd_rn(value_of(key), gumbel), token);
}

// Steps 2 to 5 of the op. As it is made, it changes nothing.
struct Adjustment {
  static constexpr uint32_t kInPrompt = 1;
  static constexpr uint32_t kInReply = 2;  // added for each time

  uint32_t* uses = nullptr;     // for each token; null without penalties
  const float* bias = nullptr;  // for each token, or null
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  float scale = 1;

  // Takes several values at once, so that their loads overlap. Both kernels must get the same bits,
  // so no rounding is left to the compiler.
  template <int kCount>
  __device__ void apply(const Token (&tokens)[kCount], float (&z)[kCount]) const {
    if (uses != nullptr) {
      uint32_t used[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) used[i] = uses[tokens[i]];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (used[i] != 0) z[i] = penalise(z[i], used[i] / kInReply);
      }
    }
    if (bias != nullptr) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) z[i] = __fadd_rn(z[i], bias[tokens[i]]);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) z[i] = clean(__fmul_rn(z[i], scale));
  }

  __device__ float penalise(float z, uint32_t replies) const {
    z = z > 0 ? z / repetition_penalty : __fmul_rn(z, repetition_penalty);
    if (replies == 0) return z;
    return __fsub_rn(z, fmaf(float(replies), frequency_penalty, presence_penalty));
  }
};

enum class Method {
  kGreedy,
  kAmongFew,   // top_k is at most kFewTokens
  kAmongMany,  // it is larger, or off
};

// A slot's Sampling.
struct Settings {
  Adjustment adjustment;
  Method method;
  int top_k;  // zero, or less than the number of tokens
  float top_p;
  float log_min_p;
  uint64_t seed;
  uint32_t choice;
  int top_logprobs;
};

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

// The two largest keys of a set, or zeros where it has fewer.
struct Leaders {
  Key first = 0;
  Key second = 0;

  __device__ friend Leaders operator+(const Leaders& a, const Leaders& b) {
    return a.first > b.first ? Leaders{a.first, max(a.second, b.first)}
                             : Leaders{b.first, max(b.second, a.first)};
  }
};

// What an output does not need stays zero.
struct Tile {
  Mass mass;         // of the raw logits, padding included
  Leaders raw;       // for top_logprobs
  Leaders adjusted;  // for a draw
  Key winner = 0;    // the largest z + gumbel, for Method::kAmongMany
};

// The argument of both kernels.
struct Job {
  SamplerShape shape;
  int tile_count;  // in a row
  DeviceStep step;
  RowsView logits;
  const Settings* settings;  // for each slot
  Tile* tiles;               // [output][tile]
  Draw* draws;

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

// The ids and values that one thread of a tile holds.
class TileShare {
 public:
  __device__ TileShare(const Job& job, const float* logits)
      : first_(job.token_at(blockIdx.x, threadIdx.x)),
        stride_(job.token_at(0, kTileThreads)),
        tokens_(job.shape.tokens) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values_[i] = token(i) < job.shape.logits ? logits[token(i)] : -kInfinity;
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

// One block for each tile (x) of each output (y).
static __global__ void __launch_bounds__(kTileThreads) summarise_kernel(Job job) {
  allow_next_kernel();
  if (blockIdx.y >= job.step.counts->outputs) return await_previous_kernel();
  const Output output = job.step.outputs[blockIdx.y];
  const Settings settings = job.settings[output.slot];
  await_previous_kernel();

  TileShare share(job, job.logits.row(blockIdx.y));
  Tile tile;
  tile.mass = share.mass();
  if (settings.top_logprobs > 0) tile.raw = share.leaders();
  if (output.token == Output::kDraw) {
    share.adjust(settings.adjustment);
    tile.adjusted = share.leaders();
    if (settings.method == Method::kAmongMany) {
      tile.winner = share.winner(noise_key(settings.seed, settings.choice, output.position));
    }
  }
  if (threadIdx.x == 0) job.tiles[blockIdx.y * job.tile_count + blockIdx.x] = tile;
}

}  // namespace lockstep::cuda::sampler
