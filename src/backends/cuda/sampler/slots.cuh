// What the device keeps of each slot's sampling. The sampler and the selector both read it.
#pragma once

#include <limits>

#include "ops/sampler.h"

namespace lockstep::cuda::sampler {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLargest = std::numeric_limits<float>::max();

// The largest top_k that is served by ranking its tokens.
inline constexpr int kFewTokens = 64;
static_assert(kMaxTopLogprobs <= kFewTokens);

// NaN becomes -infinity, and infinity the largest number, so that differences are defined.
__device__ inline float clean(float value) { return fminf(fmaxf(value, -kInfinity), kLargest); }

// The drafts on a row's path.
struct Drafts {
  unsigned long long filter;  // the marks of the tokens
  int size;
  Token tokens[kMaxDrafts];

  // Neighbouring threads hold neighbouring ids. Those share a mark, so they skip the list together.
  __device__ static unsigned long long mark(Token token) { return 1ULL << (token >> 5 & 63); }

  __device__ uint32_t count(Token token) const {
    uint32_t found = 0;
    if ((filter & mark(token)) != 0) {
#pragma unroll 1
      for (int i = 0; i < size; ++i) found += tokens[i] == token;
    }
    return found;
  }
};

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
  const Drafts* drafts = nullptr;  // that count as part of the reply, or null
  const uint32_t* mask = nullptr;  // of the output, or null

  // Takes several values at once, so that their loads overlap. Both kernels must get the same bits,
  // so no rounding is left to the compiler.
  template <int kCount>
  __device__ void apply(const Token (&tokens)[kCount], float (&z)[kCount]) const {
    if (uses != nullptr) {
      uint32_t used[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) used[i] = uses[tokens[i]];
      if (drafts != nullptr) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) used[i] += kInReply * drafts->count(tokens[i]);
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (used[i] != 0) z[i] = penalise(z[i], used[i] / kInReply);
      }
    }
    if (bias != nullptr) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) z[i] = __fadd_rn(z[i], bias[tokens[i]]);
    }
    if (mask != nullptr) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) z[i] = in_mask(mask, tokens[i]) ? z[i] : -kInfinity;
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
  float temperature;
  int top_k;  // zero, or less than the number of tokens
  float top_p;
  float log_min_p;
  uint64_t seed;
  uint32_t choice;
  int top_logprobs;
};

// The sampler of this back end, as the selector sees it.
class SlotSampler : public Sampler {
 public:
  virtual const SamplerShape& shape() const = 0;
  virtual const Settings* settings() const = 0;  // on the device, for each slot
};

}  // namespace lockstep::cuda::sampler
