#include "ops/sampler.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "ops/sampler_reference.h"
#include "support/targets.h"
#include "support/values.h"

namespace lockstep::testing::sampling {
namespace {

constexpr Capacity kCapacity{.rows = 64, .outputs = 64, .slots = 33, .context = 512, .pages = 1};
// What FP32 may blur: a share of the probability, and a logit.
constexpr double kShareSlack = 2e-5;
constexpr double kLogitSlack = 1e-4;

struct Request {
  int slot;
  int position;
  Values logits;
  Token token = Output::kDraw;
  std::vector<uint32_t> mask;  // or empty
};

struct RequestMasks final : MaskSource {
  explicit RequestMasks(std::span<const Request> of) : requests(of) {}

  bool write(int output, TokenMask mask) noexcept override {
    std::ranges::copy(requests[output].mask, mask.begin());
    return !requests[output].mask.empty();
  }

  std::span<const Request> requests;
};

// The token of the definition, and any that rounding could put in its place.
std::set<Token> allowed_tokens(const Request& request, const Sequence& sequence, int tokens) {
  const Sampling& sampling = sequence.sampling;
  const std::vector<double> z = adjust(request.logits, sequence, request.mask);
  if (sampling.temperature == 0) {
    const std::vector<Token> order = ranking(z, tokens, std::min(tokens, 2));
    const double gap = z[order[0]] - z[order.back()];
    return {order[0], gap > 0 && gap < kLogitSlack ? order.back() : order[0]};
  }
  const std::vector<Token> order =
      ranking(z, tokens, sampling.top_k > 0 ? std::min(sampling.top_k, tokens) : tokens);
  const std::vector<double> share = shares(z, order);
  const double floor = z[order[0]] + std::log(sampling.min_p);
  const auto keeps = [&](size_t rank, int side) {
    if (rank == 0) return true;
    return (sampling.top_p == 1 || share[rank - 1] < sampling.top_p + side * kShareSlack) &&
           z[order[rank]] >= floor - side * kLogitSlack;
  };
  std::vector<double> scores;
  double best = -kInfinity;
  for (size_t rank = 0; rank < order.size() && keeps(rank, 1); ++rank) {
    scores.push_back(z[order[rank]] + gumbel(sampling, request.position, order[rank]));
    if (keeps(rank, -1)) best = std::max(best, scores.back());
  }
  std::set<Token> allowed;
  for (size_t rank = 0; rank < scores.size(); ++rank) {
    if (scores[rank] >= best - kLogitSlack) allowed.insert(order[rank]);
  }
  return allowed;
}

void check_logprobs(const Draw& draw, std::span<const float> logits, int tokens, int top_count) {
  const std::vector<double> z = widen(logits);
  const double largest = std::ranges::max(z);
  double total = 0;
  for (const double value : z) total += std::exp(value - largest);
  const auto check = [&](Token token, float logprob) {
    const double expected = z[token] - largest - std::log(total);
    if (std::isinf(expected)) {
      EXPECT_EQ(logprob, -kInfinity);
    } else {
      EXPECT_NEAR(logprob, expected, kLogitSlack - 1e-6 * expected);
    }
  };
  check(draw.token, draw.logprob);
  const std::vector<Token> order = ranking(z, tokens, std::min(top_count, tokens));
  for (size_t i = 0; i < order.size(); ++i) {
    EXPECT_EQ(draw.top[i].token, order[i]) << "rank " << i;
    check(order[i], draw.top[i].value);
  }
  for (size_t i = order.size(); i < draw.top.size(); ++i) EXPECT_EQ(draw.top[i], TokenValue{});
}

class SamplerTest : public DeviceTest {
 protected:
  void make(SamplerShape new_shape) {
    TearDown();
    shape = new_shape;
    backend_ = device().open(kCapacity);
    logits_ = backend_->make_rows(kCapacity.outputs, shape.logits);
    sampler_ = backend_->make_sampler(shape);
    program_ = backend_->make_program([this](const Step& step) { sampler_->run(step, *logits_); });
  }

  void TearDown() override {
    program_.reset();
    sampler_.reset();
    logits_.reset();
    backend_.reset();
  }

  void start(int slot, const Sequence& sequence) {
    sampler_->start(slot, sequence.sampling, sequence.prompt, sequence.reply);
    sequences[slot] = sequence;
  }

  // The requests of one slot form a prompt's chunk, so only the last may draw.
  std::vector<Draw> run(const std::vector<Request>& requests) {
    static constexpr std::array<int32_t, 8> kPages{};
    Step step;
    Values rows;
    RequestMasks masks(requests);
    for (const Request& request : requests) {
      if (!request.mask.empty()) step.masks = &masks;
      if (step.lanes.empty() || step.lanes.back().slot != request.slot) {
        step.lanes.push_back({request.slot, request.position - 1, step.rows(), 0, kPages});
      }
      ++step.lanes.back().rows;
      step.outputs.push_back({step.rows(), request.slot, request.position, request.token});
      step.tokens.push_back(0);
      rows.insert(rows.end(), request.logits.begin(), request.logits.end());
    }
    logits_->write(rows);
    program_->run(step);
    EXPECT_TRUE(same_bits(logits_->read(step.rows()), rows));
    return {sampler_->draws().begin(), sampler_->draws().begin() + step.rows()};
  }

  // Runs a step, and compares each output with the definition.
  std::vector<Draw> check(const std::vector<Request>& requests) {
    std::vector<Draw> draws = run(requests);
    for (size_t i = 0; i < requests.size(); ++i) {
      const Request& request = requests[i];
      Sequence& sequence = sequences.at(request.slot);
      const Sampling& sampling = sequence.sampling;
      SCOPED_TRACE(::testing::Message()
                   << shape.tokens << " tokens, position " << request.position << ", temperature "
                   << sampling.temperature << ", top_k " << sampling.top_k << ", top_p "
                   << sampling.top_p << ", min_p " << sampling.min_p);
      const bool drawn = request.token == Output::kDraw;
      const std::set<Token> allowed =
          drawn ? allowed_tokens(request, sequence, shape.tokens) : std::set{request.token};
      if (!allowed.contains(draws[i].token)) {
        ADD_FAILURE() << "token " << draws[i].token << " in place of " << *allowed.begin();
        continue;
      }
      check_logprobs(draws[i], request.logits, shape.tokens, sampling.top_logprobs);
      if (drawn) sequence.reply.push_back(draws[i].token);
    }
    return draws;
  }

  Token draw(const Sequence& sequence, const Values& logits) {
    start(0, sequence);
    return check({{0, 9, logits}})[0].token;
  }

  // The padding would win if it could.
  Values random_logits(float deviation = 2) {
    Values logits = normal_values(random, shape.logits, deviation);
    std::fill(logits.begin() + shape.tokens, logits.end(), 6 * deviation);
    return logits;
  }

  // Gives each truncation a slot, a seed and a number of log-probabilities; returns the slots.
  int start_every_truncation(Sequence sequence = {}) {
    int slot = 0;
    for (const Sampling& each : every_truncation()) {
      Sampling& sampling = sequence.sampling;
      sampling.temperature = each.temperature;
      sampling.top_k = each.top_k;
      sampling.top_p = each.top_p;
      sampling.min_p = each.min_p;
      sampling.seed = 0x123456789 * slot;
      sampling.choice = slot % 3;
      sampling.top_logprobs = std::array{0, 1, kMaxTopLogprobs, 0, 5}[slot % 5];
      start(slot++, sequence);
    }
    return slot;
  }

  void check_every_truncation(int steps, const std::function<Values()>& logits,
                              const Sequence& sequence = {}) {
    const int slots = start_every_truncation(sequence);
    for (int position = 1; position <= steps && !HasFailure(); ++position) {
      std::vector<Request> requests;
      for (int slot = slots - 1; slot >= 0; --slot) requests.push_back({slot, position, logits()});
      check(requests);
    }
  }

  // Finds the rank of the token that wins among all, and cuts just after it and just before it.
  void check_cuts(const Values& logits, uint64_t seed) {
    Sequence sequence{truncated(1)};
    sequence.sampling.seed = seed;
    const Token winner = draw(sequence, logits);
    const std::vector<double> z = widen(logits);
    const std::vector<Token> order = ranking(z, shape.tokens, shape.tokens);
    const int rank = static_cast<int>(std::ranges::find(order, winner) - order.begin());
    if (rank < 2 || rank == shape.tokens) return;
    const std::vector<double> share = shares(z, order);
    for (const int kept : {rank, rank + 1}) {
      sequence.sampling.top_k = kept;
      sequence.sampling.top_p = 1;
      EXPECT_EQ(draw(sequence, logits) == winner, kept > rank);
      if (share[kept - 1] - share[kept - 2] < 4 * kShareSlack) continue;
      sequence.sampling.top_k = 0;
      sequence.sampling.top_p = static_cast<float>((share[kept - 1] + share[kept - 2]) / 2);
      EXPECT_EQ(draw(sequence, logits) == winner, kept > rank);
    }
  }

  Sequence penalised() {
    Sequence sequence;
    sequence.sampling.repetition_penalty = 1.3F;
    sequence.sampling.presence_penalty = 0.6F;
    sequence.sampling.frequency_penalty = 0.35F;
    sequence.sampling.logit_bias = {{2, 3}, {shape.tokens - 1, 5.5F}, {0, -100}};
    for (int i = 0; i < 12; ++i) {
      sequence.prompt.push_back(static_cast<Token>(random() % shape.tokens));
      sequence.reply.push_back(static_cast<Token>(random() % 6));
    }
    return sequence;
  }

  Random random{1};
  SamplerShape shape;
  std::map<int, Sequence> sequences;

 private:
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Rows> logits_;
  std::unique_ptr<Sampler> sampler_;
  std::unique_ptr<Program> program_;
};

TEST_P(SamplerTest, FollowsTheDefinition) {
  for (const SamplerShape each :
       {SamplerShape{1, 1}, {3, 2}, {67, 67}, {1031, 1025}, {9001, 4099}}) {
    make(each);
    check_every_truncation(3, [&] { return random_logits(); });
  }
}

TEST_P(SamplerTest, LargeVocabulariesFollowTheDefinition) {
  make(kQwen);
  check_every_truncation(1, [&] { return random_logits(3); }, penalised());
  make({49152, 49152});
  check_every_truncation(2, [&] { return random_logits(); });
}

TEST_P(SamplerTest, LargeRunsOfLikelyTokensAreRanked) {
  make({40001, 40000});
  // Neighbours, and tokens a power of two apart, tend to meet in one thread or tile.
  for (const int stride : {1, 256, 1024}) {
    check_every_truncation(1, [&] {
      Values logits = random_logits(0.3F);
      for (int i = 0; i < std::min(shape.tokens, 3000 * stride); i += stride) logits[i] += 4;
      return logits;
    });
  }
}

TEST_P(SamplerTest, MasksLimitDrawsAndLeaveLogProbabilities) {
  for (const SamplerShape each : {SamplerShape{70, 67}, {9001, 4099}}) {
    make(each);
    const int slots = start_every_truncation(penalised());
    for (int position = 1; position <= 6; ++position) {
      std::vector<Request> requests;
      for (int slot = 0; slot < slots; ++slot) {
        Request& request = requests.emplace_back(Request{slot, position, random_logits()});
        const int tokens = std::array{0, 1, 3, 50, shape.tokens}[(slot + position) % 5];
        if (tokens == 0 || position % 3 == 0) continue;
        request.mask.resize(mask_words(shape.tokens));
        for (int i = 0; i < tokens; ++i) add_to_mask(request.mask, Token(random() % shape.tokens));
      }
      check(requests);
    }
  }
}

TEST_P(SamplerTest, LowerIdsWinTies) {
  make({5003, 5000});
  check_every_truncation(1, [&] { return Values(shape.logits, -1.5F); });
  check_every_truncation(2, [&] {
    Values logits = random_logits(1);
    for (float& logit : logits) logit = std::round(logit);
    return logits;
  });
  Values zeros(shape.logits, -1);
  zeros[7] = -0.0F;
  zeros[8] = zeros[4500] = 0;
  EXPECT_EQ(draw({truncated(0)}, zeros), 7);
  EXPECT_EQ(draw({truncated(1, 1)}, zeros), 7);
}

TEST_P(SamplerTest, CutsAreExact) {
  for (const int tokens : {50, 5000}) {
    make({tokens + 1, tokens});
    for (uint64_t seed = 0; seed < 4; ++seed) {
      check_cuts(random_logits(0.1F), seed);
      check_cuts(Values(shape.logits, 2), seed);
    }
  }
}

TEST_P(SamplerTest, LargeCutsAreExact) {
  make(kQwen);
  check_cuts(random_logits(0.1F), 1);
  check_cuts(Values(shape.logits, 2), 2);
}

TEST_P(SamplerTest, BoundsAreInclusive) {
  make({4, 4});
  std::set<Token> by_top_p;
  std::set<Token> by_min_p;
  for (uint64_t seed = 0; seed < 24; ++seed) {
    Sequence half{truncated(1, 0, 0.5F)};
    Sequence peers{truncated(1, 0, 1, 1)};
    half.sampling.seed = peers.sampling.seed = seed;
    by_top_p.insert(draw(half, {3, 3, 3, 3}));
    by_min_p.insert(draw(peers, {2.9F, 3, 2.9F, 3}));
  }
  EXPECT_EQ(by_top_p, (std::set{0, 1}));
  EXPECT_EQ(by_min_p, (std::set{1, 3}));
}

TEST_P(SamplerTest, NeverDrawsNanOrMinusInfinity) {
  make({5003, 5000});
  for (const int finite : {1, 7, 2500}) {
    check_every_truncation(1, [&] {
      Values logits(shape.logits);
      for (float& logit : logits) logit = random() % 2 == 0 ? kNan : -kInfinity;
      for (const float value : normal_values(random, finite)) logits[random() % 5000] = value;
      return logits;
    });
  }
}

TEST_P(SamplerTest, ARowWithNoFiniteLogitStillGivesAToken) {
  make({5003, 5000});
  const int slots = start_every_truncation(penalised());
  for (const float value : {kNan, -kInfinity, kInfinity}) {
    std::vector<Request> requests;
    requests.reserve(slots);
    for (int slot = 0; slot < slots; ++slot) requests.push_back({slot, 1, Values(5003, value)});
    for (const Draw& each : run(requests)) {
      EXPECT_GE(each.token, 0);
      EXPECT_LT(each.token, shape.tokens);
      EXPECT_TRUE(value == kInfinity || each.logprob == -kInfinity)
          << value << ": " << each.logprob;
    }
  }
}

TEST_P(SamplerTest, PenaltiesFollowTheReply) {
  make({24, 21});
  const Values logits = random_logits();
  check_every_truncation(20, [&] { return Values(logits); }, penalised());
  // The same slots, whose new sequences must see nothing of the old.
  for (const auto penalty :
       {&Sampling::repetition_penalty, &Sampling::presence_penalty, &Sampling::frequency_penalty}) {
    Sequence sequence{.sampling = {}, .prompt = {1, 2, 2}};
    sequence.sampling.*penalty = 1.7F;
    check_every_truncation(6, [&] { return Values(logits); }, sequence);
  }
  check_every_truncation(2, [&] { return Values(logits); });
}

TEST_P(SamplerTest, PenaltiesComeBeforeTheBias) {
  make({3, 3});
  Sequence sequence{.sampling = truncated(0), .prompt = {0}};
  sequence.sampling.repetition_penalty = 2;
  EXPECT_EQ(draw(sequence, {4, 3, 0}), 1);
  EXPECT_EQ(draw(sequence, {-2, -3, -9}), 1);
  sequence.sampling.logit_bias = {{0, 1.5F}};
  EXPECT_EQ(draw(sequence, {4, 3, 0}), 0);
  sequence.sampling.repetition_penalty = 1;
  sequence.sampling.logit_bias = {{0, -kInfinity}, {2, 3.5F}};
  EXPECT_EQ(draw(sequence, {4, 3, 0}), 2);
}

TEST_P(SamplerTest, ScoresTokensWithoutAddingThemToTheReply) {
  make({4200, 4100});
  Sequence sequence{truncated(0)};
  sequence.sampling.presence_penalty = 50;
  sequence.sampling.top_logprobs = 3;
  start(4, sequence);
  start(1, penalised());
  Values logits = random_logits();
  logits[17] = 11;
  logits[4099] = 10;
  logits[5] = kNan;
  EXPECT_EQ(check({{4, 1, logits, 4099},
                   {4, 2, random_logits(), 17},
                   {4, 3, logits},
                   {1, 7, logits, 5},
                   {1, 8, random_logits(), 0}})[2]
                .token,
            17);
  EXPECT_EQ(check({{4, 4, logits}})[0].token, 4099);
}

TEST_P(SamplerTest, LargeSamplesHaveTheSoftmaxDistribution) {
  make({12, 12});
  const Values logits = random_logits(0.7F);
  constexpr int kSteps = 300;
  Sequence sequence{truncated(0.8F)};
  for (int slot = 0; slot < kCapacity.slots; ++slot) {
    sequence.sampling.seed = slot / 4;
    sequence.sampling.choice = slot % 4;
    start(slot, sequence);
  }
  std::vector<int> counts(shape.tokens);
  for (int position = 1; position <= kSteps; ++position) {
    std::vector<Request> requests;
    requests.reserve(kCapacity.slots);
    for (int slot = 0; slot < kCapacity.slots; ++slot) requests.push_back({slot, position, logits});
    for (const Draw& each : run(requests)) ++counts.at(each.token);
  }
  const std::vector<double> z = adjust(logits, sequence);
  double total = 0;
  for (const double value : z) total += std::exp(value);
  double chi_squared = 0;
  for (Token token = 0; token < shape.tokens; ++token) {
    const double expected = kSteps * kCapacity.slots * std::exp(z[token]) / total;
    chi_squared += std::pow(counts[token] - expected, 2) / expected;
  }
  EXPECT_LT(chi_squared, 31.26);  // chance exceeds it once in 1,000, at 11 degrees of freedom
}

TEST_P(SamplerTest, BitsDoNotDependOnTheBatch) {
  make({9001, 9000});
  const Sequence sequence = penalised();
  const int slots = start_every_truncation(sequence);
  std::vector<Request> requests;
  requests.reserve(slots);
  for (int slot = 0; slot < slots; ++slot) requests.push_back({slot, slot + 1, random_logits()});
  const std::vector<Draw> together = run(requests);
  for (Request& request : requests) {
    const int slot = std::exchange(request.slot, kCapacity.slots - 1);
    start(request.slot, sequences.at(slot));
    EXPECT_EQ(run({request})[0], together[slot]) << "slot " << slot;
  }
}

LOCKSTEP_ON_EVERY_TARGET(SamplerTest);

}  // namespace
}  // namespace lockstep::testing::sampling
