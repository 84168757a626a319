// The parts of speculation that need no model. Costs are simulated.
#include <cmath>
#include <numeric>

#include "engine/speculation/draft_tree.h"
#include "engine/speculation/forecast.h"
#include "engine/speculation/level_guesser.h"
#include "engine/speculation/lookup.h"
#include "engine/speculation/policy.h"
#include "engine/support.h"

namespace lockstep::testing {
namespace {

using ::testing::ElementsAre;
using Tokens = std::vector<Token>;

double uniform(Random& random) { return static_cast<double>(random() % 1'000'000) / 1e6; }

// Follows the first guesses.
Tokens chain_of(const Guesser& guesser, size_t most, Tokens path = {}) {
  while (path.size() < most && !guesser.after(path).empty()) {
    path.push_back(guesser.after(path)[0].token);
  }
  return path;
}

TEST(Lookup, ContinuesTheLongestMatchAndOfThoseTheLatest) {
  EXPECT_THAT(chain_of(Lookup(Tokens{1, 2, 3, 4, 9, 2, 3, 5, 1, 2, 3}, 0), 2), ElementsAre(4, 9));
  EXPECT_THAT(chain_of(Lookup(Tokens{1, 2, 3, 1, 2, 4, 7, 1, 2}, 0), 2), ElementsAre(4, 7));
  EXPECT_THAT(chain_of(Lookup(Tokens{1, 2, 1, 2}, 0), 5), ElementsAre(1, 2, 1, 2, 1));
  EXPECT_THAT(chain_of(Lookup(Tokens{1, 2, 3, 4, 8}, 0), 4, {1, 2}), ElementsAre(1, 2, 3, 4));
  for (const Tokens& text : {Tokens{0}, Tokens{0, 0}, Tokens{1, 2, 3, 2}}) {
    EXPECT_TRUE(Lookup(text, 0).after({}).empty());
  }
}

TEST(Lookup, FindsPassagesFromAllOverALongPromptAndGrowsSurerOfThem) {
  Random random(1);
  const Tokens prompt = random_tokens(random, 200'000);
  Lookup lookup(prompt, 4000);
  for (size_t start = 0; start < prompt.size(); start += 2000) {
    float chance = 0;
    for (size_t i = start; i < start + 40; ++i) {
      if (i >= start + 30) {
        const Guesses guesses = lookup.after({});
        chance = std::max(chance, guesses.empty() ? 0 : guesses[0].chance);
        ASSERT_TRUE(guesses.empty() || guesses[0].chance < 0.5F || guesses[0].token == prompt[i]);
      }
      lookup.append(prompt[i]);
    }
    EXPECT_GT(chance, 0.9F) << start;
  }
}

// Of a few tokens, so that the text often guesses them too.
std::vector<DraftLevel> random_levels(Random& random, int count) {
  std::vector<DraftLevel> levels(count);
  int previous = 0;
  for (DraftLevel& level : levels) {
    std::iota(level.tokens.begin(), level.tokens.end(), 0);
    std::shuffle(level.tokens.begin(), level.tokens.begin() + 4, random);
    for (auto& chances : level.chances) {
      float left = 1;
      for (float& chance : chances) left -= chance = left * static_cast<float>(uniform(random));
    }
    const auto& chances = level.chances[previous];
    previous = level.chosen = std::ranges::max_element(chances) - chances.begin();
  }
  return levels;
}

struct RandomLane {
  RandomLane(Random& random, int depth) : levels(random_levels(random, depth)) {
    model.assign(levels);
    for (int i = 0; i < 40; ++i) text.append(static_cast<Token>(random() % 4));
  }

  std::vector<DraftLevel> levels;
  LevelGuesser model;
  Lookup text{{}, 40};
  Calibration calibration;
  Calibration::Leaning leaning{};
  Forecast forecast{model, &text, calibration, leaning};
};

void expect_depth_first_and_distinct(const DraftTree& tree) {
  for (int row = 1; row < tree.rows; ++row) {
    const int parent = tree.shape.parent(row);
    ASSERT_TRUE((tree.shape.path(row - 1) | 1) >> parent & 1) << "row " << row;
    for (int other = 1; other < row; ++other) {
      ASSERT_FALSE(tree.shape.parent(other) == parent && tree.tokens[other] == tree.tokens[row]);
    }
  }
}

TEST(DraftTree, HoldsTheLikeliestPathsDepthFirst) {
  Random random(2);
  for (int trial = 0; trial < 300; ++trial) {
    const RandomLane lane(random, trial % 8);
    const int depth = 1 + trial % kMaxDrafts;
    const DraftTree grown =
        grow_tree(lane.forecast, {.depth = depth, .drafts = 15, .likeliest = 15});
    const DraftTree tree = lay_out(grown, static_cast<int>(random() % grown.rows));
    ASSERT_NO_FATAL_FAILURE(expect_depth_first_and_distinct(tree));

    const float least = std::ranges::min(std::span(tree.chances).first(tree.rows));
    for (int row = 0; row < tree.rows; ++row) {
      ASSERT_LE(tree.shape.depth(row), depth);
      if (tree.shape.depth(row) == depth) continue;
      for (const Follower& follower : lane.forecast.after(tree.path_to(row))) {
        bool present = false;
        for (int child = row + 1; child < tree.rows; ++child) {
          present |= tree.shape.parent(child) == row && tree.tokens[child] == follower.token;
        }
        ASSERT_TRUE(present || tree.chances[row] * follower.chance <= least) << trial;
      }
    }
  }
}

TEST(DraftTree, AFixedChainIsTheSelectorsWalkWhateverStandsBesideIt) {
  Random random(3);
  for (int chain = 1; chain <= kMaxDrafts; ++chain) {
    RandomLane lane(random, chain);
    if (chain % 2 == 0) {
      lane.levels[0].chances[0].fill(std::nanf(""));
      lane.model.assign(lane.levels);
    }
    const DraftTree grown =
        grow_tree(lane.forecast, {.depth = chain, .drafts = 15, .chain = chain, .likeliest = 2});
    const DraftTree tree = lay_out(grown, grown.drafts());
    expect_depth_first_and_distinct(tree);
    EXPECT_EQ(tree.drafts(), std::min(chain + 2, kMaxDrafts));
    ASSERT_EQ(tree.shape.trunk(tree.rows), chain + 1);
    for (int i = 0; i < chain; ++i) {
      EXPECT_EQ(tree.tokens[i + 1], lane.levels[i].tokens[lane.levels[i].chosen]);
    }
  }
}

// Always guesses the token 1.
struct Claimer final : Guesser {
  explicit Claimer(float chance) { guesses.push_back({1, chance}); }
  Guesses after(std::span<const Token> /*path*/) const override { return guesses; }

  Guesses guesses;
};

TEST(Forecast, BelievesWhatItMeasuresOfEachLane) {
  Random random(4);
  Calibration calibration;
  const Claimer boastful(0.99F);
  constexpr std::array kTruths{0.1, 0.7};
  std::array<Calibration::Leaning, 2> leanings{};
  std::array<double, 2> means{};
  for (int round = 0; round < 450; ++round) {
    for (const int lane : {0, 1}) {
      Forecast forecast(boastful, nullptr, calibration, leanings[lane]);
      if (round >= 50) means[lane] += forecast.after({})[0].chance / 400;
      forecast.learn({}, uniform(random) < kTruths[lane] ? 1 : 2);
    }
  }
  for (const int lane : {0, 1}) EXPECT_NEAR(means[lane], kTruths[lane], 0.05);
}

// Seconds, as a device would time them.
struct Machine {
  const char* name;
  bool serial;
  double (*verify)(int rows);
  double (*draft)(int lanes, int lookahead);
};

double card_verify(int rows) { return rows == 1 ? 6.5e-3 : 6.1e-3 + 93e-6 * round_up(rows, 8); }
double processor_verify(int rows) { return 30e-3 + 20e-3 * std::max(rows - 2, 0); }

constexpr std::array kMachines{
    Machine{"card, block", false, card_verify, [](int n, int) { return 1.2e-3 + 0.1e-3 * n; }},
    Machine{"card, serial", true, card_verify, [](int, int levels) { return 0.5e-3 * levels; }},
    Machine{"processor, block", false, processor_verify,
            [](int n, int levels) { return 4e-3 * n * (levels + 1); }},
    Machine{"processor, serial", true, processor_verify,
            [](int n, int levels) { return 3e-3 * n * levels; }},
};

// Lanes whose drafter is right by chance, and claims to be nearly always.
class Simulation {
 public:
  Simulation(const Machine& machine, int lanes)
      : machine_(machine),
        policy_({lanes, std::min(lanes * kMaxTreeRows, kMostReplyRows), 7, machine.serial}),
        slots_(lanes),
        leanings_(lanes) {
    std::iota(slots_.begin(), slots_.end(), 0);
    for (const int slot : slots_) policy_.start(slot);
  }

  // Tokens in a second, as a multiple of what no drafts give.
  double gain(int rounds, double truth) {
    tokens_ = seconds_ = 0;
    for (int i = 0; i < rounds; ++i) round(truth);
    return tokens_ / seconds_ / plain_speed();
  }

  // Of the best fixed width.
  double best_gain(double truth) const {
    double best = 1;
    double tokens = 1;
    for (int drafts = 1; drafts <= 7; ++drafts) {
      tokens += std::pow(truth, drafts);
      const double seconds = machine_.verify(lanes() * (drafts + 1)) +
                             machine_.draft(lanes(), machine_.serial || drafts <= 3 ? drafts : 7);
      best = std::max(best, lanes() * tokens / seconds / plain_speed());
    }
    return best;
  }

 private:
  int lanes() const { return static_cast<int>(slots_.size()); }
  double plain_speed() const { return lanes() / machine_.verify(lanes()); }
  Forecast forecast(int slot) { return {drafter_, nullptr, calibration_, leanings_[slot]}; }

  // The clock jitters, and now and then reads far too much.
  double timed(double seconds) {
    return seconds * (random_() % 50 == 0 ? 5 : 0.98 + 0.04 * uniform(random_));
  }

  void round(double truth) {
    std::vector<DraftTree> trees(lanes());
    std::vector<Policy::Offer> offers(lanes());
    for (const int slot : slots_) {
      trees[slot] =
          grow_tree(forecast(slot), {lookahead_, kMaxDrafts, 0, kMaxDrafts, kLeastChance});
      offers[slot].chances = std::span(trees[slot].chances).subspan(1, trees[slot].drafts());
    }
    policy_.ration(offers);
    const int next = policy_.choose_lookahead(slots_, false);

    int drafts = 0;
    for (const int slot : slots_) {
      drafts += offers[slot].drafts;
      draw(slot, offers[slot].drafts, truth);
    }
    ASSERT_LE(lanes() + drafts, kMostReplyRows);
    const double verify = machine_.verify(lanes() + drafts);
    const double draft = next > 0 ? machine_.draft(lanes(), next) : 0;
    policy_.note_round({lanes(), drafts, false, lanes(), next, {timed(verify), 0, timed(draft)}});
    seconds_ += verify + draft;
    lookahead_ = next;
  }

  void draw(int slot, int drafts, double truth) {
    Tokens path;
    bool right = true;
    while (right && std::ssize(path) <= drafts) {
      ++tokens_;
      if (std::ssize(path) == lookahead_) break;
      right = uniform(random_) < truth;
      forecast(slot).learn(path, right ? 1 : 2);
      if (right) path.push_back(1);
    }
    if (lookahead_ > 0) policy_.note_streak(slot, kFromModel, std::ssize(path), !right);
  }

  Machine machine_;
  Policy policy_;
  Claimer drafter_{0.9F};
  Calibration calibration_;
  std::vector<int> slots_;
  std::vector<Calibration::Leaning> leanings_;
  Random random_{5};
  int lookahead_ = 0;
  double tokens_ = 0;
  double seconds_ = 0;
};

void for_each_load(const auto& check) {
  for (const Machine& machine : kMachines) {
    for (const int lanes : {1, 4, 16}) {
      SCOPED_TRACE(fmt::format("{}, {} lanes", machine.name, lanes));
      check(Simulation(machine, lanes));
    }
  }
}

// The first rounds pay for measuring the machine.
TEST(Policy, ADrafterThatIsAlwaysWrongCostsLittle) {
  for_each_load([](Simulation simulation) {
    EXPECT_GT(simulation.gain(600, 0), 0.95);
    EXPECT_GT(simulation.gain(2000, 0), 0.98);
  });
}

TEST(Policy, ComesNearTheBestFixedWidthAtAnyAcceptance) {
  for (const double truth : {0.15, 0.3, 0.5, 0.7, 0.9}) {
    for_each_load([&](Simulation simulation) {
      const double gain = simulation.gain(1500, truth);
      EXPECT_GT(gain, 0.96) << truth;
      EXPECT_GT(gain, 0.92 * simulation.best_gain(truth)) << truth;
    });
  }
}

TEST(Policy, DraftsAgainWhenTheTextBecomesPredictable) {
  for_each_load([](Simulation simulation) {
    simulation.gain(1000, 0);
    simulation.gain(100, 0.9);
    EXPECT_GT(simulation.gain(300, 0.9), 0.88 * simulation.best_gain(0.9));
  });
}

TEST(Policy, GivesRowsToTheLanesThatGainMost) {
  Policy policy({.slots = 3, .rows = 8});
  const std::array sure{0.9F, 0.8F, 0.7F, 0.6F, 0.1F};
  const std::array unsure{0.5F, 0.2F};
  std::array<Policy::Offer, 3> offers{{{unsure}, {}, {sure}}};
  policy.ration(offers);
  EXPECT_THAT((std::array{offers[0].drafts, offers[1].drafts, offers[2].drafts}),
              ElementsAre(1, 0, 4));
}

TEST(Policy, RestsTheModelWhileTheTextIsCopied) {
  Policy policy({.slots = 1, .rows = 16, .lookahead = 7});
  const std::array slots{0};
  policy.start(0);
  for (const bool copied : {true, false}) {
    int drafted = 0;
    for (int round = 0; round < 100; ++round) {
      const int lookahead = policy.choose_lookahead(slots, false);
      if (round >= 50 && lookahead > 0) ++drafted;
      policy.note_round({1, 15, false, 1, lookahead, {card_verify(16), 0, 1.3e-3}});
      policy.note_round({1, 0, false, 0, 0, {card_verify(1)}});
      policy.note_streak(0, kFromText, copied ? 16 : 0, !copied);
      if (lookahead > 0) policy.note_streak(0, kFromModel, 3, true);
    }
    EXPECT_TRUE(copied ? drafted < 10 : drafted == 50) << drafted;
  }
}

}  // namespace
}  // namespace lockstep::testing
