#include "ops/selector.h"

#include <algorithm>
#include <array>
#include <map>

#include "base/error.h"
#include "formats/codec.h"
#include "ops/sampler_reference.h"
#include "support/targets.h"
#include "support/values.h"

namespace lockstep::testing::sampling {
namespace {

constexpr Capacity kCapacity{
    .rows = 64, .outputs = 64, .slots = 4, .context = 512, .pages = 1, .drafts = kMaxDrafts};
constexpr std::array<int32_t, 8> kPages{};
constexpr double kChanceSlack = 1e-4;

// A lane that draws its anchor, and what a drafter makes of it.
struct Guess {
  int slot = 0;
  Sequence sequence{};  // with the anchor at the end of its reply
  int position = 0;     // of the anchor
  std::vector<Values> logits{};
  std::vector<Values> hidden{};
};

using Levels = std::vector<DraftLevel>;

class SelectorTest : public DeviceTest {
 protected:
  // A selector that makes its levels in one block, or one by one.
  void make(SamplerShape new_shape, const SelectorSpec& new_spec, bool single = false) {
    TearDown();
    shape = new_shape;
    spec_ = new_spec;
    single_ = single;
    rank_ = spec_.codebooks ? static_cast<int>(spec_.codebooks->successors.columns) : 0;
    backend_ = device().open(kCapacity);
    target_logits_ = backend_->make_rows(kMaxTreeRows, shape.logits);
    for (int i = 0; i < (single ? kMaxDrafts : 1); ++i) {
      logits_.push_back(
          backend_->make_rows(single ? kCapacity.slots : kCapacity.outputs, shape.logits));
    }
    if (rank_ > 0) hidden_ = backend_->make_rows(kCapacity.rows, rank_);
    sampler_ = backend_->make_sampler(shape);
    selector_ = backend_->make_selector(*sampler_, spec_);
    steps_ = backend_->make_draft_steps(*sampler_, *selector_);
    program_ = backend_->make_program([this](const Step& step) {
      sampler_->run(step, *target_logits_);
      if (step.lookahead == 0) return;
      if (!single_)
        return selector_->choose_block(steps_->block(step, 0), *logits_[0], hidden_.get());
      for (int level = 0; level < step.lookahead; ++level) {
        selector_->choose_level(steps_->single(step, level), level, *logits_[level]);
      }
    });
  }

  void TearDown() override {
    program_.reset();
    steps_.reset();
    selector_.reset();
    sampler_.reset();
    hidden_.reset();
    logits_.clear();
    target_logits_.reset();
    backend_.reset();
  }

  SelectorSpec with_codebooks(int tokens, int rank, DType first, DType second) {
    SelectorSpec spec;
    spec.codebooks.emplace();
    spec.codebooks->predecessors = random_tensor(random, first, tokens, rank);
    spec.codebooks->successors = random_tensor(random, second, tokens, rank);
    return spec;
  }

  // The padding would win if it could. The anchor and the penalised tokens are among the
  // candidates.
  Guess random_guess(int slot, Sampling sampling, int levels) {
    sampling.seed = random();
    sampling.choice = slot;
    Guess guess{.slot = slot, .position = 5 + static_cast<int>(random() % 100)};
    if (slot % 2 == 0) {
      sampling.repetition_penalty = 1.1F;
      sampling.presence_penalty = 0.3F;
      sampling.frequency_penalty = 0.2F;
      sampling.logit_bias = {{shape.tokens - 1, 0.7F}, {0, -0.4F}};
    }
    const auto anchor = static_cast<Token>(random() % shape.tokens);
    guess.sequence = {sampling, {0}, {shape.tokens - 1, shape.tokens - 1, anchor}};
    for (int level = 0; level < levels; ++level) {
      Values& logits = guess.logits.emplace_back(normal_values(random, shape.logits, 2));
      std::fill(logits.begin() + shape.tokens, logits.end(), 20.0F);
      const float top = *std::max_element(logits.begin(), logits.begin() + shape.tokens);
      for (const Token token : {0, anchor, shape.tokens - 1})
        logits[token] = top - normal_values(random, 1, 0.5F)[0];
      guess.hidden.push_back(normal_values(random, rank_, std::sqrt(rank_ + 1.0F)));
    }
    return guess;
  }

  std::vector<Guess> random_guesses(int levels) {
    std::vector<Guess> guesses;
    guesses.reserve(3);
    for (const int slot : {2, 0, 1}) {
      guesses.push_back(random_guess(slot, truncations_[turn_++ % truncations_.size()], levels));
    }
    return guesses;
  }

  // A lane that does not look ahead comes first.
  std::vector<Levels> run(const std::vector<Guess>& guesses) {
    Step step{.tokens = {0}, .lanes = {{3, 0, 0, 1, kPages}}};
    step.lookahead = static_cast<int>(guesses[0].logits.size());
    std::vector<Values> logits(logits_.size());
    Values hidden;
    for (const Guess& guess : guesses) {
      const auto& [sampling, prompt, reply] = guess.sequence;
      sampler_->start(guess.slot, sampling, prompt, std::span(reply).first(reply.size() - 1));
      step.lanes.push_back({guess.slot, guess.position - 1, step.rows(), 1, kPages, true});
      step.lanes.back().looks_ahead = true;
      step.outputs.push_back({step.rows(), guess.slot, guess.position, reply.back()});
      step.tokens.push_back(0);
      hidden.insert(hidden.end(), rank_, 99.0F);  // the anchor's row
      for (int level = 0; level < step.lookahead; ++level) {
        Values& rows = logits[single_ ? level : 0];
        rows.insert(rows.end(), guess.logits[level].begin(), guess.logits[level].end());
        hidden.insert(hidden.end(), guess.hidden[level].begin(), guess.hidden[level].end());
      }
    }
    target_logits_->write(Values(guesses.size() * shape.logits));
    for (size_t i = 0; i < logits.size() && !logits[i].empty(); ++i) logits_[i]->write(logits[i]);
    if (hidden_) hidden_->write(hidden);
    program_->run(step);
    std::vector<Levels> all(guesses.size());
    for (int n = 0; n < std::ssize(all); ++n) {
      all[n].assign(selector_->levels(n).begin(), selector_->levels(n).begin() + step.lookahead);
    }
    return all;
  }

  // The drafts that the sampler accepts of the walk, if the target's logits are the drafter's.
  RowSet verify(const Guess& guess, const Levels& levels) {
    const auto drafts = static_cast<int>(levels.size());
    Step step{.tokens = {guess.sequence.reply.back()},
              .lanes = {{guess.slot, guess.position, 0, drafts + 1, kPages, true}}};
    Values rows;
    for (int row = 0; row <= drafts; ++row) {
      if (row < drafts) step.tokens.push_back(levels[row].tokens[levels[row].chosen]);
      step.outputs.push_back({row, guess.slot, guess.position + row + 1});
      const Values& logits = guess.logits[std::min(row, drafts - 1)];
      rows.insert(rows.end(), logits.begin(), logits.end());
    }
    target_logits_->write(rows);
    program_->run(step);
    return sampler_->verdicts()[0].accepted;
  }

  void check(const std::vector<Guess>& guesses) {
    const std::vector<Levels> all = run(guesses);
    for (size_t n = 0; n < all.size(); ++n) {
      for (int level = 0; level < std::ssize(all[n]) && !HasFailure(); ++level) {
        const Sampling& sampling = guesses[n].sequence.sampling;
        SCOPED_TRACE(::testing::Message()
                     << shape.tokens << " tokens, rank " << rank_ << ", lane " << n << ", level "
                     << level << ", temperature " << sampling.temperature << ", top_k "
                     << sampling.top_k << ", top_p " << sampling.top_p << ", min_p "
                     << sampling.min_p);
        check_level(guesses[n], all[n], level);
      }
    }
  }

  Random random{1};
  SamplerShape shape;

 private:
  void check_level(const Guess& guess, const Levels& levels, int level) {
    const DraftLevel& got = levels[level];
    const int count = std::min(kCandidates, shape.tokens);
    const std::vector<Token> candidates = ranking(widen(guess.logits[level]), shape.tokens, count);
    for (int c = 0; c < kCandidates; ++c) {
      ASSERT_EQ(got.tokens[c], c < count ? candidates[c] : 0) << "candidate " << c;
    }
    const int from = level == 0 ? 0 : levels[level - 1].chosen;
    for (int p = 0; p < kCandidates; ++p) {
      std::vector<double> expected(kCandidates);
      if (single_ || level == 0 ? p == from : p < count) {
        const Token before = level == 0 ? guess.sequence.reply.back() : levels[level - 1].tokens[p];
        std::ranges::copy(chances(guess, level, before, candidates), expected.begin());
      }
      for (int c = 0; c < kCandidates; ++c) {
        ASSERT_NEAR(got.chances[p][c], expected[c], expected[c] == 0 ? 0 : kChanceSlack)
            << "edge " << p << " to " << c;
      }
    }
    ASSERT_TRUE(got.chosen >= 0 && got.chosen < count) << got.chosen;
    EXPECT_EQ(got.chances[from][got.chosen], std::ranges::max(got.chances[from]));
  }

  // Steps 2 and 3.
  double score(const Guess& guess, int level, Token before, Token token) const {
    const double logit = guess.logits[level][token];
    if (!(logit > -kInfinity)) return -kInfinity;
    double z = spec_.scale * logit;
    if (spec_.cap != 0) z = spec_.cap * std::tanh(z / spec_.cap);
    if (rank_ == 0) return z;
    const auto& [predecessors, successors] = *spec_.codebooks;
    Values a(rank_);
    Values b(rank_);
    decode(predecessors.type, predecessors.row(before), a);
    decode(successors.type, successors.row(token), b);
    for (int r = 0; r < rank_; ++r) z += double{a[r]} * guess.hidden[level][r] * b[r];
    return z;
  }

  // Steps 4 and 5.
  std::vector<double> chances(const Guess& guess, int level, Token before,
                              const std::vector<Token>& candidates) const {
    const Sampling& sampling = guess.sequence.sampling;
    Values scores(shape.tokens, -kInfinity);
    for (const Token token : candidates)
      scores[token] = static_cast<float>(score(guess, level, before, token));
    const std::vector<double> z = adjust(scores, guess.sequence);
    std::vector<Token> order = candidates;
    std::ranges::sort(order, [&](Token a, Token b) { return z[a] != z[b] ? z[a] > z[b] : a < b; });
    const bool noisy = sampling.temperature > 0;
    if (noisy && sampling.top_k > 0) order.resize(std::min<size_t>(order.size(), sampling.top_k));
    const std::vector<double> share = shares(z, order);

    std::map<Token, double> weights;
    double total = 0;
    for (size_t rank = 0; rank < order.size(); ++rank) {
      const Token token = order[rank];
      double s = z[token] - z[order[0]];
      if (noisy) {
        if (rank > 0 && sampling.top_p < 1 && share[rank - 1] >= sampling.top_p) break;
        if (s < std::log(sampling.min_p)) break;
        s = sampling.temperature * (s + gumbel(sampling, guess.position + 1 + level, token));
      }
      total += weights[token] = std::exp(s);
    }
    std::vector<double> result(candidates.size());
    for (size_t c = 0; c < result.size(); ++c) result[c] = weights[candidates[c]] / total;
    return result;
  }

  const std::vector<Sampling> truncations_{truncated(0, 2, 0.5F),
                                           truncated(1),
                                           truncated(0.7F, 20, 0.8F),
                                           truncated(1, 1),
                                           truncated(2.5F, 0, 1, 0.6F),
                                           truncated(2, 5, 0.63F, 0.05F),
                                           truncated(0)};
  size_t turn_ = 0;
  SelectorSpec spec_;
  bool single_ = false;
  int rank_ = 0;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Rows> target_logits_;
  std::vector<std::unique_ptr<Rows>> logits_;
  std::unique_ptr<Rows> hidden_;
  std::unique_ptr<Sampler> sampler_;
  std::unique_ptr<Selector> selector_;
  std::unique_ptr<DraftSteps> steps_;
  std::unique_ptr<Program> program_;
};

TEST_P(SelectorTest, FollowsTheDefinitionWithoutCodebooks) {
  for (const bool single : {false, true}) {
    for (const SamplerShape each : {SamplerShape{7, 5}, {67, 67}, {4200, 4100}}) {
      make(each, {}, single);
      for (const int levels : {1, kMaxDrafts, 3}) check(random_guesses(levels));
    }
    make({300, 290}, {.scale = 0.6F, .cap = 4}, single);
    check(random_guesses(4));
  }
}

TEST_P(SelectorTest, FollowsTheDefinitionWithCodebooksOfEveryType) {
  std::vector<TypeTraits> types(std::begin(kTypes), std::end(kTypes));
  std::erase_if(types, [](const TypeTraits& type) { return type.rotated; });
  for (size_t i = 0; i < types.size(); ++i) {
    const TypeTraits& other = types[(i + 1) % types.size()];
    const int block = std::max(types[i].block_values, other.block_values);
    const int rank = std::array{round_up(5, block), round_up(290, block), 1024}[i % 3];
    make({210, 200}, with_codebooks(210, rank, types[i].type, other.type));
    check(random_guesses(3));
  }
}

TEST_P(SelectorTest, RefusesARotatedCodebook) {
  EXPECT_THROW(make({210, 200}, with_codebooks(210, 256, DType::kQ8_0, DType::kMQ4V2)), Error);
}

TEST_P(SelectorTest, LargeVocabulariesFollowTheDefinition) {
  make(kQwen, with_codebooks(kQwen.logits, 32, DType::kQ8_0, DType::kIQ4_NL));
  check({random_guess(0, truncated(0.7F, 20, 0.8F), 7)});
}

TEST_P(SelectorTest, LowerIdsWinTiesAndNanIsLeftOut) {
  make({4200, 4100}, {.cap = 30});
  Guess guess = random_guess(1, truncated(0), 3);
  guess.logits[0].assign(shape.logits, 1.5F);
  for (float& logit : guess.logits[1]) logit = std::round(logit);
  guess.logits[2].assign(shape.logits, kNan);
  guess.logits[2][4000] = guess.logits[2][9] = -3;
  check({guess});
  const std::vector<Levels> levels = run({guess});
  for (const DraftLevel& level : levels[0]) EXPECT_EQ(level.chosen, 0);
}

TEST_P(SelectorTest, RowsWithNoFiniteLogitStillGiveTokensAndChances) {
  make({210, 200}, with_codebooks(210, 32, DType::kQ8_0, DType::kBF16));
  std::vector<Guess> guesses = random_guesses(4);
  for (Guess& guess : guesses) {
    guess.logits[0].assign(shape.logits, kNan);
    guess.logits[1].assign(shape.logits, kInfinity);
    guess.logits[2].assign(shape.logits, -kInfinity);
    guess.hidden[3].assign(32, kNan);
  }
  for (const Levels& levels : run(guesses)) {
    for (const DraftLevel& level : levels) {
      for (const Token token : level.tokens)
        EXPECT_TRUE(token >= 0 && token < shape.tokens) << token;
      EXPECT_TRUE(level.chosen >= 0 && level.chosen < kCandidates) << level.chosen;
      EXPECT_NEAR(std::accumulate(level.chances[0].begin(), level.chances[0].end(), 0.0), 1,
                  kChanceSlack);
    }
  }
}

TEST_P(SelectorTest, TheTargetsOwnLogitsAreAlwaysAccepted) {
  for (const bool single : {false, true}) {
    make({4200, 4100}, {}, single);
    for (const Sampling& sampling : {truncated(0), truncated(1, 16), truncated(0.6F, 10, 0.9F),
                                     truncated(3, 16, 0.8F, 0.5F)}) {
      const Guess guess = random_guess(1, sampling, kMaxDrafts);
      EXPECT_EQ(verify(guess, run({guess})[0]), 0xFFFEU) << "temperature " << sampling.temperature;
    }
  }
}

TEST_P(SelectorTest, BitsDoNotDependOnTheBatch) {
  make({4200, 4100}, with_codebooks(4200, 256, DType::kQ4_K, DType::kQ4_K));
  const std::vector<Guess> guesses = random_guesses(7);
  const std::vector<Levels> together = run(guesses);
  for (size_t n = 0; n < guesses.size(); ++n) {
    EXPECT_TRUE(run({guesses[n]})[0] == together[n]) << "lane " << n;
  }
}

LOCKSTEP_ON_EVERY_TARGET(SelectorTest);

}  // namespace
}  // namespace lockstep::testing::sampling
