// A task draws for one output. Truncation selects among candidates and never sorts the vocabulary.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numbers>
#include <vector>

#include "backends/cpu/ops.h"
#include "backends/cpu/sampling.h"
#include "ops/acceptance.h"

namespace lockstep::cpu {
namespace {

Candidates at_least(std::span<const float> z, float bar, TokenValue* room) {
  size_t size = 0;
  for (size_t token = 0; token < z.size(); ++token) {
    if (z[token] >= bar) room[size++] = {static_cast<Token>(token), z[token]};
  }
  return {room, size};
}

void apply_mask(const uint32_t* mask, std::span<float> z) {
  for (Token token = 0; token < std::ssize(z); ++token) {
    if (!in_mask(mask, token)) z[token] = kNever;
  }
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

// The drafts on the path of a row.
class Drafts {
 public:
  Drafts(const Step& step, const Lane& lane, RowSet path) {
    for (; path != 0; path &= path - 1) {
      tokens_[size_++] = step.tokens[lane.first_row + std::countr_zero(path)];
    }
  }

  std::span<const Token> tokens() const { return {tokens_.data(), size_}; }

 private:
  std::array<Token, kMaxDrafts> tokens_{};
  size_t size_ = 0;
};

Drafts drafts_before(const Step& step, int row) {
  const Lane& lane = lane_of(step, row);
  return {step, lane, lane.replying ? lane.tree.path(row - lane.first_row) : 0};
}

class HostSampler final : public HostOp<SlotSampler> {
 public:
  HostSampler(Context& context, const SamplerShape& shape)
      : HostOp(context),
        shape_(shape),
        width_(round_up(shape.logits, kGroup)),
        z_(make_buffer<float>(width_ * context.pool.size())),
        candidates_(make_buffer<TokenValue>(width_ * context.pool.size())),
        mask_words_(mask_words(shape.tokens)),
        mask_room_(make_buffer<uint32_t>(mask_words_ * context.capacity.outputs)),
        masks_(context.capacity.outputs) {
    for (int i = 0; i < context.capacity.slots; ++i) slots_.emplace_back(shape.logits);
    draws_.reserve(context.capacity.outputs);
    verdicts_.reserve(context.capacity.slots);
  }

  const SamplerShape& shape() const override { return shape_; }
  const SamplingSlot& slot(int index) const override { return slots_[index]; }

  void start(int slot, const Sampling& sampling, std::span<const Token> prompt,
             std::span<const Token> reply) override {
    slots_[slot].start(sampling, prompt, reply);
  }

  void run(const Step& step, const Rows& logits) override {
    draws_.resize(step.outputs.size());
    fetch_masks(step);
    pool().for_each(std::ssize(draws_), [&](int i, int thread) {
      const Output& output = step.outputs[i];
      draws_[i] = draw(output, drafts_before(step, output.row), masks_[i], host(logits).row(i),
                       {&z_[thread * width_], width_}, &candidates_[thread * width_]);
    });

    verdicts_.clear();
    int end = 0;
    for (const Lane& lane : step.lanes) {
      const int first = end;
      while (end < std::ssize(draws_) && step.outputs[end].row < lane.first_row + lane.rows) ++end;
      const bool drew =
          end > first && (lane.replying || step.outputs[end - 1].token == Output::kDraw);
      verdicts_.push_back(drew ? conclude(step, lane, lane.replying ? first : end - 1) : Verdict{});
    }
  }

  std::span<const Draw> draws() const override { return draws_; }
  std::span<const Verdict> verdicts() const override { return verdicts_; }

 private:
  void fetch_masks(const Step& step) {
    for (int i = 0; i < std::ssize(step.outputs); ++i) {
      const TokenMask room(&mask_room_[i * mask_words_], mask_words_);
      const bool masked = step.masks != nullptr && step.outputs[i].token == Output::kDraw &&
                          step.masks->write(i, room);
      masks_[i] = masked ? room.data() : nullptr;
    }
  }

  // Accepts a lane's drafts, and extends its reply. `first` is the output of its first draw.
  Verdict conclude(const Step& step, const Lane& lane, int first) {
    const int rows = lane.replying ? lane.rows : 1;
    std::array<Token, kMaxTreeRows> drawn{};
    for (int row = 0; row < rows; ++row) drawn[row] = draws_[first + row].token;
    const RowSet accepted =
        accept_drafts(lane.tree, rows, &step.tokens[lane.first_row], drawn.data());

    SamplingSlot& slot = slots_[lane.slot];
    const Drafts drafts(step, lane, accepted);
    for (const Token token : drafts.tokens()) slot.add_to_reply(token);
    slot.add_to_reply(drawn[last_row(accepted)]);
    return {accepted, first + last_row(accepted)};
  }

  Draw draw(const Output& output, const Drafts& drafts, const uint32_t* mask, const float* logits,
            std::span<float> z, TokenValue* room) const {
    const SamplingSlot& slot = slots_[output.slot];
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
      slot.adjust(z, drafts.tokens());
      if (mask != nullptr) apply_mask(mask, z.first(shape_.tokens));
      std::ranges::fill(z.subspan(shape_.tokens), kNever);
      draw.token = choose(slot.sampling(), output.position, z, room);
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
  size_t mask_words_;
  std::shared_ptr<uint32_t[]> mask_room_;
  std::vector<const uint32_t*> masks_;  // of each output, or null
  std::vector<SamplingSlot> slots_;
  std::vector<Draw> draws_;
  std::vector<Verdict> verdicts_;
};

}  // namespace

std::unique_ptr<Sampler> make_sampler(Context& context, const SamplerShape& shape) {
  return std::make_unique<HostSampler>(context, shape);
}

}  // namespace lockstep::cpu
