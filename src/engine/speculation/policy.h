// Chooses how much to guess and to verify, for the most tokens in a second over all lanes. It knows
// only what it is told, and no choice of it changes a token.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "engine/speculation/costs.h"
#include "engine/speculation/guesser.h"
#include "engine/stats.h"
#include "ops/tree.h"

namespace lockstep {

// A draft that is less likely to be accepted is not worth a row, however cheap rows seem.
inline constexpr float kLeastChance = 0.03F;

class Policy {
 public:
  struct Limits {
    int slots = 0;
    int rows = 0;         // of a step's replies, and of a drafter's blocks; up to kMostReplyRows
    int lookahead = 0;    // that the model drafter was made for; zero without one
    bool serial = false;  // as DrafterInfo::serial
  };

  // What a lane could verify.
  struct Offer {
    std::span<const float> chances;  // of its drafts, the likeliest first
    int drafts = 0;                  // that it is granted
  };

  struct Round {
    int lanes = 0;
    int drafts = 0;
    bool chunks = false;  // it held a prompt's rows too
    int lanes_ahead = 0;
    int lookahead = 0;
    PhaseSeconds seconds;
  };

  explicit Policy(const Limits& limits);

  // Gives a slot to a sequence.
  void start(int slot) { records_[slot] = usual_; }

  // There is an offer for every lane that replies.
  void ration(std::span<Offer> offers);
  // For the lanes in these slots together, since each number of them is a program of its own. A
  // lane that is about to start its reply always gets a guess.
  int choose_lookahead(std::span<const int> slots, bool newcomer);

  void note_round(const Round& round);
  // A source's first guesses were right `hits` times in a row. Then came a wrong one if `missed`.
  void note_streak(int slot, Source source, int hits, bool missed);

 private:
  // For each depth: how often a source's guess is right, if those before it were.
  struct Rates {
    std::array<float, kMaxDrafts> by_depth{};
    float weight = 2;  // of what they hold, in streaks

    void note(int hits, bool missed, float most_weight);
  };
  using Record = std::array<Rates, kSources>;

  struct Choice {
    int drafts = 0;
    double tokens_per_second = 0;
  };

  struct Bid {
    float chance = 0;
    int lane = 0;
  };

  Choice best_choice(int lanes, const Costs::Curve& verify, double draft_seconds) const;
  void bid_as_usual(std::span<const int> slots, int lookahead);

  Limits limits_;
  Few<int, 5> lookaheads_;
  Costs costs_;
  std::vector<Record> records_;  // by slot
  Record usual_{};               // of all lanes
  std::vector<Bid> bids_;        // the likeliest first

  int lookahead_ = 0;  // the last one that was chosen
  double seconds_since_draft_ = 0;
  float surprise_ = 0;  // hits of the model's last first guesses, beyond what was expected
};

}  // namespace lockstep
