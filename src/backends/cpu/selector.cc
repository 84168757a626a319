// A task makes one level of one lane. The walk comes after, and only looks up.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <optional>
#include <vector>

#include "backends/cpu/ops.h"
#include "backends/cpu/sampling.h"
#include "base/error.h"
#include "formats/codec.h"

namespace lockstep::cpu {
namespace {

using Scores = std::array<TokenValue, kCandidates>;
using Chances = std::array<float, kCandidates>;

// NaN becomes -infinity, and infinity the largest number, so that differences are defined.
float clean(float value) {
  return std::isnan(value) ? kNever : std::min(value, std::numeric_limits<float>::max());
}

// The least likely of the scores that the sampling keeps.
TokenValue find_cut(const Sampling& sampling, Candidates scores) {
  std::ranges::sort(scores, kLikelier);
  const float top = scores[0].value;
  if (sampling.top_k > 0) scores = scores.first(std::min<size_t>(sampling.top_k, scores.size()));
  const auto weight = [&](size_t rank) {
    return std::exp((double{scores[rank].value} - top) / sampling.temperature);
  };
  double total = 0;
  for (size_t rank = 0; rank < scores.size(); ++rank) total += weight(rank);
  size_t kept = 1;
  for (double above = 1; kept < scores.size(); above += weight(kept++)) {
    if (sampling.top_p < 1 && above >= sampling.top_p * total) break;
    if (!(weight(kept) >= sampling.min_p)) break;
  }
  return scores[kept - 1];
}

// Steps 4 and 5 of the op, for the first `count` scores. Returns the likeliest.
int weigh(const SamplingSlot& slot, int position, Scores scores, int count, Chances& chances) {
  const Sampling& sampling = slot.sampling();
  const Candidates candidates(scores.data(), count);
  slot.adjust(candidates);
  for (TokenValue& each : candidates) each.value = clean(each.value);
  if (sampling.temperature > 0) {
    Scores sorted = scores;
    const TokenValue cut = find_cut(sampling, {sorted.data(), candidates.size()});
    const uint64_t key = noise_key(sampling.seed, sampling.choice, position);
    for (TokenValue& each : candidates) {
      const float noise = sampling.temperature * gumbel(noise_uniform(key, each.token));
      each.value = kLikelier(cut, each) ? kNever : clean(each.value + noise);
    }
  }

  const auto best = std::ranges::min_element(candidates, kLikelier);
  float total = 0;
  for (int c = 0; c < count; ++c) {
    chances[c] = &scores[c] == &*best        ? 1
                 : scores[c].value == kNever ? 0
                                             : std::exp(scores[c].value - best->value);
    total += chances[c];
  }
  for (float& chance : chances) chance /= total;
  return static_cast<int>(best - candidates.begin());
}

// A copy of a tensor, in its stored form.
class Codebook {
 public:
  Codebook(HugeArena& arena, const Tensor& tensor)
      : info_(tensor), bytes_(arena.allocate<std::byte>(tensor.size_bytes())) {
    const TypeTraits& type = traits(tensor.type);
    if (type.rotated) fail("a codebook cannot have the rotated type {}", type.name);
    std::ranges::copy(tensor.bytes, bytes_.get());
  }

  std::vector<float> row(Token token) const {
    std::vector<float> values(info_.columns);
    decode(info_.type, {&bytes_[token * info_.row_bytes()], info_.row_bytes()}, values);
    return values;
  }

 private:
  TensorInfo info_;
  std::shared_ptr<std::byte[]> bytes_;
};

class HostSelector final : public HostOp<Selector> {
 public:
  HostSelector(Context& context, const SlotSampler& sampler, const SelectorSpec& spec)
      : HostOp(context),
        sampler_(sampler),
        scale_(spec.scale),
        cap_(spec.cap),
        count_(std::min(kCandidates, sampler.shape().tokens)),
        width_(round_up(sampler.shape().logits, kGroup)),
        z_(make_buffer<float>(width_ * context.pool.size())),
        lanes_(context.capacity.slots) {
    if (spec.codebooks) {
      predecessors_.emplace(context.arena, spec.codebooks->predecessors);
      successors_.emplace(context.arena, spec.codebooks->successors);
    }
  }

  void choose_block(const Step& step, const Rows& logits, const Rows* hidden) override {
    const int lookahead = step.lookahead;
    pool().for_each(std::ssize(step.outputs), [&](int i, int thread) {
      list_candidates(host(logits).row(i), thread, lanes_[i / lookahead], i % lookahead);
    });
    pool().for_each(std::ssize(step.outputs), [&](int i, int /*thread*/) {
      Guesses& lane = lanes_[i / lookahead];
      const int level = i % lookahead;
      const Token anchor = step.tokens[step.lanes[i / lookahead].first_row];
      const std::span<const Token> before =
          level == 0 ? std::span(&anchor, 1)
                     : std::span(lane.levels[level - 1].tokens.cbegin(), count_);
      score_edges(step.outputs[i], before,
                  hidden ? host(*hidden).row(step.outputs[i].row) : nullptr, lane, level);
    });
    for (size_t n = 0; n < step.lanes.size(); ++n) {
      for (int level = 0; level < lookahead; ++level) lanes_[n].walk(level);
    }
  }

  void choose_level(const Step& step, int level, const Rows& logits) override {
    pool().for_each(std::ssize(step.outputs), [&](int n, int thread) {
      Guesses& lane = lanes_[n];
      list_candidates(host(logits).row(n), thread, lane, level);
      score_edge_row(step.outputs[n], lane.scores[level], lane.walked_from(level), lane, level);
      lane.walk(level);
    });
  }

  std::span<const DraftLevel, kMaxDrafts> levels(int n) const override { return lanes_[n].levels; }

 private:
  struct Guesses {
    std::array<DraftLevel, kMaxDrafts> levels;
    std::array<Scores, kMaxDrafts> scores;                           // after step 2
    std::array<std::array<int, kCandidates>, kMaxDrafts> likeliest;  // after each predecessor

    int walked_from(int level) const { return level == 0 ? 0 : levels[level - 1].chosen; }
    void walk(int level) { levels[level].chosen = likeliest[level][walked_from(level)]; }
  };

  // Steps 1 and 2. In a vocabulary that is too small, the spare places hold token 0.
  void list_candidates(const float* logits, int thread, Guesses& lane, int level) const {
    const std::span<float> z(&z_[thread * width_], width_);
    kernels().copy_logits(logits, sampler_.shape().logits, z);
    std::array<TokenValue, size_t{2} * kCandidates> room;
    const Candidates found = largest(z.first(sampler_.shape().tokens), count_, room.data());
    std::ranges::sort(found, kLikelier);
    lane.levels[level] = {};
    for (int c = 0; c < count_; ++c) {
      const float scaled = scale_ * found[c].value;
      const bool capped = cap_ != 0 && found[c].value != kNever;
      lane.levels[level].tokens[c] = found[c].token;
      lane.scores[level][c] = {found[c].token, capped ? cap_ * std::tanh(scaled / cap_) : scaled};
    }
  }

  // Step 3, after each of the tokens `before`. Without codebooks, `hidden` is null.
  void score_edges(const Output& output, std::span<const Token> before, const float* hidden,
                   Guesses& lane, int level) const {
    std::array<std::vector<float>, kCandidates> successors;
    for (int c = 0; hidden && c < count_; ++c) {
      successors[c] = successors_->row(lane.levels[level].tokens[c]);
    }
    for (int p = 0; p < std::ssize(before); ++p) {
      Scores scores = lane.scores[level];
      if (hidden) {
        std::vector<float> query = predecessors_->row(before[p]);
        for (size_t r = 0; r < query.size(); ++r) query[r] *= hidden[r];
        for (int c = 0; c < count_; ++c) {
          scores[c].value +=
              std::inner_product(query.begin(), query.end(), successors[c].begin(), 0.0F);
        }
      }
      score_edge_row(output, scores, p, lane, level);
    }
  }

  void score_edge_row(const Output& output, const Scores& scores, int p, Guesses& lane,
                      int level) const {
    lane.likeliest[level][p] = weigh(sampler_.slot(output.slot), output.position, scores, count_,
                                     lane.levels[level].chances[p]);
  }

  const SlotSampler& sampler_;
  float scale_;
  float cap_;
  int count_;  // of candidates
  size_t width_;
  std::shared_ptr<float[]> z_;  // a row for each thread
  std::optional<Codebook> predecessors_;
  std::optional<Codebook> successors_;
  std::vector<Guesses> lanes_;
};

}  // namespace

std::unique_ptr<Selector> make_selector(Context& context, const Sampler& sampler,
                                        const SelectorSpec& spec) {
  return std::make_unique<HostSelector>(context, static_cast<const SlotSampler&>(sampler), spec);
}

}  // namespace lockstep::cpu
