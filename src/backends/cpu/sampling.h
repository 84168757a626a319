// What the sampler and the selector share: each slot's sampling, and choosing among candidates.
#pragma once

#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "ops/sampler.h"

namespace lockstep::cpu {

inline constexpr float kNever = -std::numeric_limits<float>::infinity();

using Candidates = std::span<TokenValue>;

inline constexpr auto kLikelier = [](const TokenValue& a, const TokenValue& b) {
  return a.value != b.value ? a.value > b.value : a.token < b.token;
};

// Moves the `count` likeliest to the front, with the least of them last.
void select(Candidates candidates, size_t count);
// The `count` largest, in any order. There must be room for twice as many, or for all of z.
Candidates largest(std::span<const float> z, size_t count, TokenValue* room);

float gumbel(float u);

// A sequence's settings, and the tokens that it holds.
class SamplingSlot {
 public:
  explicit SamplingSlot(int tokens);

  const Sampling& sampling() const { return sampling_; }

  void start(const Sampling& sampling, std::span<const Token> prompt, std::span<const Token> reply);
  void add_to_reply(Token token);

  // Penalties and bias for a row of logits, as if the reply also held `drafts`.
  void adjust(std::span<float> z, std::span<const Token> drafts) const;
  // The same for a few tokens, without drafts.
  void adjust(Candidates candidates) const;

 private:
  void see(Token token);
  float penalize(float z, uint32_t uses) const;

  Sampling sampling_;                   // with its biases in the order of their tokens
  std::shared_ptr<uint32_t[]> counts_;  // zero if unseen, else one more than its uses in the reply
  std::vector<Token> seen_;
};

// The sampler of this back end, as the selector sees it.
class SlotSampler : public Sampler {
 public:
  virtual const SamplerShape& shape() const = 0;
  virtual const SamplingSlot& slot(int index) const = 0;
};

}  // namespace lockstep::cpu
