#include "backends/cpu/sampling.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cpu/memory.h"

namespace lockstep::cpu {

void select(Candidates candidates, size_t count) {
  std::ranges::nth_element(candidates, candidates.begin() + count - 1, kLikelier);
}

// Most values fall short of those already found.
Candidates largest(std::span<const float> z, size_t count, TokenValue* room) {
  size_t size = 0;
  float bar = kNever;
  for (size_t token = 0; token < z.size(); ++token) {
    if (z[token] <= bar && size >= count) continue;
    room[size++] = {static_cast<Token>(token), z[token]};
    if (size == 2 * count) {
      select({room, size}, count);
      size = count;
      bar = room[count - 1].value;
    }
  }
  select({room, size}, count);
  return {room, count};
}

float gumbel(float u) { return -std::log(-std::log1p(-u)); }

SamplingSlot::SamplingSlot(int tokens) : counts_(make_buffer<uint32_t>(tokens)) {
  seen_.reserve(tokens);
}

void SamplingSlot::start(const Sampling& sampling, std::span<const Token> prompt,
                         std::span<const Token> reply) {
  sampling_ = sampling;
  std::ranges::sort(sampling_.logit_bias, {}, &TokenValue::token);
  for (const Token token : seen_) counts_[token] = 0;
  seen_.clear();
  for (const Token token : prompt) see(token);
  for (const Token token : reply) add_to_reply(token);
}

void SamplingSlot::add_to_reply(Token token) {
  see(token);
  ++counts_[token];
}

void SamplingSlot::adjust(std::span<float> z, std::span<const Token> drafts) const {
  std::array<float, kMaxDrafts> of_drafts{};
  for (size_t i = 0; i < drafts.size(); ++i) {
    const Token token = drafts[i];
    const auto on_path = static_cast<uint32_t>(std::ranges::count(drafts, token));
    of_drafts[i] = penalize(z[token], std::max(counts_[token], 1U) - 1 + on_path);
  }
  for (const Token token : seen_) z[token] = penalize(z[token], counts_[token] - 1);
  for (size_t i = 0; i < drafts.size(); ++i) z[drafts[i]] = of_drafts[i];
  for (const auto [token, bias] : sampling_.logit_bias) z[token] += bias;
}

void SamplingSlot::adjust(Candidates candidates) const {
  const std::vector<TokenValue>& biases = sampling_.logit_bias;
  for (auto& [token, z] : candidates) {
    if (counts_[token] > 0) z = penalize(z, counts_[token] - 1);
    const auto bias = std::ranges::lower_bound(biases, token, {}, &TokenValue::token);
    if (bias != biases.end() && bias->token == token) z += bias->value;
  }
}

void SamplingSlot::see(Token token) {
  if (counts_[token] > 0) return;
  counts_[token] = 1;
  seen_.push_back(token);
}

float SamplingSlot::penalize(float z, uint32_t uses) const {
  z = z > 0 ? z / sampling_.repetition_penalty : z * sampling_.repetition_penalty;
  if (uses == 0) return z;
  return z - (sampling_.presence_penalty + uses * sampling_.frequency_penalty);
}

}  // namespace lockstep::cpu
