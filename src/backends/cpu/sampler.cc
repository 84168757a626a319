// A task draws for one output. Truncation selects among candidates and never sorts the vocabulary.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>
#include <vector>

#include "backends/cpu/ops.h"

namespace lockstep::cpu {
namespace {

constexpr float kNever = -std::numeric_limits<float>::infinity();

using Candidates = std::span<TokenValue>;

constexpr auto kLikelier = [](const TokenValue& a, const TokenValue& b) {
  return a.value != b.value ? a.value > b.value : a.token < b.token;
};

// Moves the `count` likeliest to the front, with the least of them last.
void select(Candidates candidates, size_t count) {
  std::ranges::nth_element(candidates, candidates.begin() + count - 1, kLikelier);
}

// The `count` largest, in any order. Most values fall short of those already found.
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

Candidates at_least(std::span<const float> z, float bar, TokenValue* room) {
  size_t size = 0;
  for (size_t token = 0; token < z.size(); ++token) {
    if (z[token] >= bar) room[size++] = {static_cast<Token>(token), z[token]};
  }
  return {room, size};
}

double mass(Candidates candidates, float top) {
  double total = 0;
  for (const TokenValue& candidate : candidates) total += std::exp(candidate.value - top);
  return total;
}

// The fewest likeliest whose mass reaches `wanted`, by bisection.
Candidates nucleus(Candidates candidates, float top, double wanted) {
  size_t kept = 0;
  size_t end = candidates.size();
  while (end - kept > 1) {
    const size_t half = (end - kept) / 2;
    select(candidates.subspan(kept, end - kept), half);
    if (const double more = mass(candidates.subspan(kept, half), top); more >= wanted) {
      end = kept + half;
    } else {
      wanted -= more;
      kept += half;
    }
  }
  return candidates.first(end);
}

float gumbel(float u) { return -std::log(-std::log1p(-u)); }

// gumbel(u) < -ln(u), and u's exponent bounds that without a logarithm.
float gumbel_bound(float u) {
  const int exponent = static_cast<int>(std::bit_cast<uint32_t>(u) >> 23) - 127;
  return static_cast<float>(1 - exponent) * std::numbers::ln2_v<float>;
}

Token noisy_argmax(Candidates candidates, TokenValue top, float bar, uint64_t key) {
  TokenValue best{top.token, top.value + gumbel(noise_uniform(key, top.token))};
  for (const auto [token, z] : candidates) {
    const float u = noise_uniform(key, token);
    if (z < bar || z + gumbel_bound(u) < best.value) continue;
    best = std::min(best, {token, z + gumbel(u)}, kLikelier);
  }
  return best.token;
}

// A sequence's settings, and the tokens that it holds.
class Slot {
 public:
  explicit Slot(int tokens) : counts_(make_buffer<uint32_t>(tokens)) { seen_.reserve(tokens); }

  const Sampling& sampling() const { return sampling_; }

  void start(const Sampling& sampling, std::span<const Token> prompt,
             std::span<const Token> reply) {
    sampling_ = sampling;
    for (const Token token : seen_) counts_[token] = 0;
    seen_.clear();
    for (const Token token : prompt) see(token);
    for (const Token token : reply) add_to_reply(token);
  }

  void add_to_reply(Token token) {
    see(token);
    ++counts_[token];
  }

  void penalize_and_bias(std::span<float> z) const {
    for (const Token token : seen_) {
      float& value = z[token];
      value =
          value > 0 ? value / sampling_.repetition_penalty : value * sampling_.repetition_penalty;
      if (const uint32_t uses = counts_[token] - 1; uses > 0) {
        value -= sampling_.presence_penalty + uses * sampling_.frequency_penalty;
      }
    }
    for (const auto [token, bias] : sampling_.logit_bias) z[token] += bias;
  }

 private:
  void see(Token token) {
    if (counts_[token] > 0) return;
    counts_[token] = 1;
    seen_.push_back(token);
  }

  Sampling sampling_;
  std::shared_ptr<uint32_t[]> counts_;  // zero if unseen, else one more than its uses in the reply
  std::vector<Token> seen_;
};

class HostSampler final : public HostOp<Sampler> {
 public:
  HostSampler(Context& context, const SamplerShape& shape)
      : HostOp(context),
        shape_(shape),
        width_(round_up(shape.logits, kGroup)),
        z_(make_buffer<float>(width_ * context.pool.size())),
        candidates_(make_buffer<TokenValue>(width_ * context.pool.size())) {
    for (int i = 0; i < context.capacity.slots; ++i) slots_.emplace_back(shape.logits);
    draws_.reserve(context.capacity.outputs);
  }

  void start(int slot, const Sampling& sampling, std::span<const Token> prompt,
             std::span<const Token> reply) override {
    slots_[slot].start(sampling, prompt, reply);
  }

  void run(const Step& step, const Rows& logits) override {
    draws_.resize(step.outputs.size());
    pool().for_each(std::ssize(draws_), [&](int i, int thread) {
      draws_[i] = draw(step.outputs[i], host(logits).row(i), {&z_[thread * width_], width_},
                       &candidates_[thread * width_]);
    });
  }

  std::span<const Draw> draws() const override { return draws_; }

 private:
  Draw draw(const Output& output, const float* logits, std::span<float> z, TokenValue* room) {
    Slot& slot = slots_[output.slot];
    kernels().copy_logits(logits, shape_.logits, z);
    const float top = z[kernels().argmax(z)];
    const auto log_total = static_cast<float>(std::log(kernels().sum_exp(z, top)));
    const auto logprob = [&](Token token) {
      const float logit = logits[token];
      if (!(logit > kNever)) return kNever;
      return (logit == top ? 0 : logit - top) - (std::isfinite(top) ? log_total : 0);
    };

    Draw draw{output.token};
    if (const int count = std::min(slot.sampling().top_logprobs, shape_.tokens); count > 0) {
      const Candidates likeliest = largest(z.first(shape_.tokens), count, room);
      std::ranges::sort(likeliest, kLikelier);
      for (int i = 0; i < count; ++i)
        draw.top[i] = {likeliest[i].token, logprob(likeliest[i].token)};
    }
    if (output.token == Output::kDraw) {
      slot.penalize_and_bias(z);
      std::ranges::fill(z.subspan(shape_.tokens), kNever);
      draw.token = choose(slot.sampling(), output.position, z, room);
      slot.add_to_reply(draw.token);
    }
    draw.logprob = logprob(draw.token);
    return draw;
  }

  Token choose(const Sampling& sampling, int position, std::span<float> z, TokenValue* room) const {
    const Token likeliest = kernels().argmax(z);
    if (sampling.temperature == 0) return likeliest;
    const float top = z[likeliest] / sampling.temperature;
    if (!std::isfinite(top)) return likeliest;
    kernels().divide(z, sampling.temperature);
    return noisy_argmax(truncate(sampling, z, top, room), {likeliest, top},
                        top + std::log(sampling.min_p),
                        noise_key(sampling.seed, sampling.choice, position));
  }

  // Applies top_k and top_p. It may also drop tokens that cannot win.
  Candidates truncate(const Sampling& sampling, std::span<const float> z, float top,
                      TokenValue* room) const {
    const std::span<const float> tokens = z.first(shape_.tokens);
    const double p = sampling.top_p;
    if (sampling.top_k > 0 && sampling.top_k < shape_.tokens) {
      const Candidates kept = largest(tokens, sampling.top_k, room);
      return p < 1 ? nucleus(kept, top, p * mass(kept, top)) : kept;
    }
    if (p < 1) {
      // All the tokens below this bar together hold less than what top_p leaves out.
      const double total = kernels().sum_exp(z, top);
      const auto bar = static_cast<float>(top + std::log((1 - p) * total / (2.0 * shape_.tokens)));
      return nucleus(at_least(tokens, bar, room), top, p * total);
    }
    constexpr float kNoiseRange = 26;  // gumbel lies between -2.9 and 22.9
    return at_least(tokens, top - kNoiseRange, room);
  }

  SamplerShape shape_;
  size_t width_;
  std::shared_ptr<float[]> z_;  // a row for each thread
  std::shared_ptr<TokenValue[]> candidates_;
  std::vector<Slot> slots_;
  std::vector<Draw> draws_;
};

}  // namespace

std::unique_ptr<Sampler> make_sampler(Context& context, const SamplerShape& shape) {
  return std::make_unique<HostSampler>(context, shape);
}

}  // namespace lockstep::cpu
