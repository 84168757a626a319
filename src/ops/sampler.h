// From a row of logits to a token. In this order:
//
//   1. Ids from SamplerShape::tokens on are padding, and are left out. NaN counts as -infinity.
//   2. A token of the prompt or the reply: z = z / repetition_penalty if z > 0, else z x it.
//   3. A token that the reply holds n > 0 times: z -= presence_penalty + n x frequency_penalty.
//   4. z += logit_bias. Outside the output's mask, z = -infinity. At temperature 0 the largest z is
//      the token.
//   5. z /= temperature.
//   6. top_k keeps the k largest. Of these, top_p keeps the fewest largest whose share of the kept
//      probability reaches p. Of these, min_p keeps those with z >= largest z + ln(min_p).
//   7. The token is the one with the largest z + gumbel(seed, choice, position, token).
//
// Wherever two values are equal, the lower id counts as the larger. Log-probabilities are the
// log-softmax of the raw logits, padding included.
//
// For a draft's row, the reply also holds the drafts on its path. A draft is accepted if its parent
// is the root or was accepted, and it is the first child whose token equals the parent's draw.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "ops/activations.h"
#include "ops/op.h"
#include "ops/step.h"

namespace lockstep {

inline constexpr int kMaxTopLogprobs = 20;

struct TokenValue {
  Token token = 0;
  float value = 0;

  friend bool operator==(const TokenValue&, const TokenValue&) = default;
};

struct Sampling {
  float temperature = 1;
  int top_k = 0;  // zero keeps all
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::vector<TokenValue> logit_bias;  // distinct tokens
  uint64_t seed = 0;
  uint32_t choice = 0;   // tells apart the replies to one request
  int top_logprobs = 0;  // up to kMaxTopLogprobs
};

struct Draw {
  Token token = 0;
  float logprob = 0;
  // The `top_logprobs` likeliest tokens, likeliest first. The rest is zero.
  std::array<TokenValue, kMaxTopLogprobs> top{};

  friend bool operator==(const Draw&, const Draw&) = default;
};

// What became of a lane that drew.
struct Verdict {
  RowSet accepted = 0;  // its drafts
  int output = -1;      // whose draw is the lane's last; -1 in a lane that did not draw

  friend bool operator==(const Verdict&, const Verdict&) = default;
};

struct SamplerShape {
  int logits = 0;  // the width of a row
  int tokens = 0;  // how many of them are tokens
};

class Sampler : public Op {
 public:
  // Gives a slot to a sequence, between steps. The accepted drafts and the last draw of each run()
  // join the reply.
  virtual void start(int slot, const Sampling& sampling, std::span<const Token> prompt,
                     std::span<const Token> reply) = 0;

  // Row i of `logits` belongs to step.outputs[i], and is left as it is.
  virtual void run(const Step& step, const Rows& logits) = 0;

  // Element i belongs to output i of the step that ran last.
  virtual std::span<const Draw> draws() const = 0;
  // Element i belongs to lane i of that step, if it had outputs.
  virtual std::span<const Verdict> verdicts() const = 0;
};

// Two rounds of multiply and shift that spread every bit over the word (SplitMix64's finaliser).
constexpr uint64_t scramble(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

// What all the tokens of one draw share.
constexpr uint64_t noise_key(uint64_t seed, uint32_t choice, int position) {
  return scramble(scramble(seed + 0x9E3779B97F4A7C15) ^
                  (uint64_t{choice} << 32 | static_cast<uint32_t>(position)));
}

// A uniform u in (0, 1), finest near 0, where the noise is largest: gumbel = -ln(-ln(1 - u)).
constexpr float noise_uniform(uint64_t key, Token token) {
  const uint64_t bits = scramble(key + 0x9E3779B97F4A7C15 * (static_cast<uint64_t>(token) + 1));
  const float u = (static_cast<float>(static_cast<uint32_t>(bits >> 32)) + 0.5F) * 0x1p-32F;
  return u < 1 ? u : 1 - 0x1p-24F;
}

}  // namespace lockstep
