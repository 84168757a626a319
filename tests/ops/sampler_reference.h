// The definition of sampling in FP64, for the tests of the sampler and the selector.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <set>
#include <span>
#include <vector>

#include "ops/sampler.h"

namespace lockstep::testing::sampling {

inline constexpr SamplerShape kQwen{248320, 248077};
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

using Values = std::vector<float>;

struct Sequence {
  Sampling sampling;
  std::vector<Token> prompt{};
  std::vector<Token> reply{};
};

inline Sampling truncated(float temperature, int top_k = 0, float top_p = 1, float min_p = 0) {
  Sampling sampling;
  sampling.temperature = temperature;
  sampling.top_k = top_k;
  sampling.top_p = top_p;
  sampling.min_p = min_p;
  return sampling;
}

inline std::vector<Sampling> every_truncation() {
  std::vector<Sampling> all{truncated(0), truncated(0, 20, 0.5F, 0.1F), truncated(1.5F, 0, 0)};
  for (const int top_k : {0, 1, 20, 64, 65, 1000}) {
    all.push_back(truncated(1, top_k));
    all.push_back(truncated(0.7F, top_k, 0.8F));
    all.push_back(truncated(2.5F, top_k, 1, 0.3F));
    all.push_back(truncated(2, top_k, 0.6F, 0.05F));
  }
  return all;
}

inline std::vector<double> widen(std::span<const float> logits) {
  std::vector<double> z(logits.begin(), logits.end());
  std::ranges::replace_if(z, [](double value) { return std::isnan(value); }, -kInfinity);
  return z;
}

// The first `count` of the tokens, from the largest z down.
inline std::vector<Token> ranking(const std::vector<double>& z, int tokens, int count) {
  std::vector<Token> order(tokens);
  std::iota(order.begin(), order.end(), 0);
  const auto before = [&](Token a, Token b) { return z[a] > z[b] || (z[a] == z[b] && a < b); };
  std::ranges::nth_element(order, order.begin() + count, before);
  order.resize(count);
  std::ranges::sort(order, before);
  return order;
}

// Steps 1 to 5. An empty mask is none.
inline std::vector<double> adjust(std::span<const float> logits, const Sequence& sequence,
                                  std::span<const uint32_t> mask = {}) {
  const Sampling& sampling = sequence.sampling;
  std::vector<double> z = widen(logits);
  std::set<Token> seen(sequence.prompt.begin(), sequence.prompt.end());
  seen.insert(sequence.reply.begin(), sequence.reply.end());
  for (const Token token : seen) {
    z[token] *= z[token] > 0 ? 1.0 / sampling.repetition_penalty : sampling.repetition_penalty;
    const double count = std::ranges::count(sequence.reply, token);
    if (count > 0) z[token] -= sampling.presence_penalty + count * sampling.frequency_penalty;
  }
  for (const TokenValue& bias : sampling.logit_bias) z[bias.token] += bias.value;
  for (Token token = 0; token < std::ssize(z) && token < 32 * std::ssize(mask); ++token) {
    if (!in_mask(mask.data(), token)) z[token] = -kInfinity;
  }
  if (sampling.temperature > 0) {
    for (double& value : z) value /= sampling.temperature;
  }
  return z;
}

// The share of the probability of `order` that its first 1, 2, ... tokens have.
inline std::vector<double> shares(const std::vector<double>& z, const std::vector<Token>& order) {
  std::vector<double> sums(order.size());
  double total = 0;
  for (size_t i = 0; i < order.size(); ++i) sums[i] = total += std::exp(z[order[i]] - z[order[0]]);
  for (double& sum : sums) sum /= total;
  return sums;
}

inline double gumbel(const Sampling& sampling, int position, Token token) {
  const double u = noise_uniform(noise_key(sampling.seed, sampling.choice, position), token);
  return -std::log(-std::log1p(-u));
}

}  // namespace lockstep::testing::sampling
