#include "engine/speculation/policy.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace lockstep {
namespace {

constexpr float kFirstHope = 0.7F;  // of a model's guess
// The streaks that a record remembers.
constexpr float kLaneMemory = 16;
constexpr float kUsualMemory = 64;
// A depth that was not reached drifts towards the one before it, at this share of the usual pace.
constexpr float kDrift = 0.15F;

// While drafting does not pay, it may lose this share of the time, to notice when it would again.
constexpr double kProbeShare = 0.01;
// A probe that goes so much better than expected, for each lane, is repeated at once.
constexpr float kEncouraging = 0.3F;

// Few, since each is a program of its own. A block drafter is not asked for more than it learnt.
Few<int, 5> lookaheads_of(const Policy::Limits& limits) {
  Few<int, 5> lookaheads;
  if (limits.serial) {
    for (const int each : {1, 2, 3, 5, 7}) lookaheads.push_back(each);
  } else if (limits.lookahead > 0) {
    for (const int each : {1, 3, 7}) {
      if (each < limits.lookahead) lookaheads.push_back(each);
    }
    lookaheads.push_back(limits.lookahead);
  }
  return lookaheads;
}

}  // namespace

void Policy::Rates::note(int hits, bool missed, float most_weight) {
  weight = std::min(weight + 1, most_weight);
  for (int depth = 0; depth < kMaxDrafts; ++depth) {
    float& rate = by_depth[depth];
    if (depth < hits) {
      rate += (1 - rate) / weight;
    } else if (depth == hits && missed) {
      rate -= rate / weight;
    } else if (depth > 0) {
      rate += kDrift * (by_depth[depth - 1] - rate) / weight;
    }
    // Left to shrink, it would become subnormal, and slow.
    rate = std::max(rate, 0.01F);
  }
}

Policy::Policy(const Limits& limits)
    : limits_(limits),
      lookaheads_(lookaheads_of(limits)),
      costs_(limits.slots),
      records_(limits.slots) {
  usual_[kFromModel].by_depth.fill(kFirstHope);
  bids_.reserve(limits.slots * kMaxDrafts);
}

void Policy::ration(std::span<Offer> offers) {
  const int lanes = static_cast<int>(offers.size());
  bids_.clear();
  for (int lane = 0; lane < lanes; ++lane) {
    offers[lane].drafts = 0;
    for (const float chance : offers[lane].chances) bids_.push_back({chance, lane});
  }
  if (bids_.empty() || lanes >= limits_.rows) return;
  std::ranges::sort(bids_, std::greater(), &Bid::chance);
  const Choice choice = best_choice(lanes, costs_.verify(lanes, Costs::Mood::kHopeful),
                                    costs_.draft(lanes, lookahead_));
  for (const Bid& bid : std::span(bids_).first(choice.drafts)) ++offers[bid.lane].drafts;
}

int Policy::choose_lookahead(std::span<const int> slots, bool newcomer) {
  const int lanes = static_cast<int>(slots.size());
  if (lanes == 0 || lanes >= limits_.rows || lookaheads_.empty()) return lookahead_ = 0;
  const Costs::Curve verify = costs_.verify(lanes, Costs::Mood::kSober);
  const auto speed_with = [&](int lookahead) {
    bid_as_usual(slots, lookahead);
    return best_choice(lanes, verify, costs_.draft(lanes, lookahead)).tokens_per_second;
  };
  int best = 0;
  double best_speed = 0;
  for (const int lookahead : lookaheads_) {
    if (lanes * (lookahead + 1) > limits_.rows) break;
    if (const double speed = speed_with(lookahead); speed > best_speed) {
      best = lookahead;
      best_speed = speed;
    }
  }
  if (best == 0) return lookahead_ = 0;
  // The seconds that a round with drafts is expected to lose. The more, the rarer the probes.
  const double loss = verify[0] * (speed_with(0) / best_speed - 1);
  const bool encouraged = std::exchange(surprise_, 0) > kEncouraging * lanes;
  return lookahead_ =
             newcomer || encouraged || loss <= kProbeShare * seconds_since_draft_ ? best : 0;
}

void Policy::note_round(const Round& round) {
  const double seconds = round.seconds.verify + round.seconds.commit;
  if (!round.chunks && round.lanes < limits_.rows) {
    costs_.note_verify(round.lanes, round.drafts, seconds);
  }
  seconds_since_draft_ += seconds;
  if (round.lookahead > 0) {
    costs_.note_draft(round.lanes_ahead, round.lookahead, round.seconds.draft);
    seconds_since_draft_ = 0;
  }
}

void Policy::note_streak(int slot, Source source, int hits, bool missed) {
  Rates& rates = records_[slot][source];
  if (source == kFromModel) surprise_ += (hits > 0 ? 1.0F : 0.0F) - rates.by_depth[0];
  rates.note(hits, missed, kLaneMemory);
  usual_[source].note(hits, missed, kUsualMemory);
}

// How many of the bids to take. Costs rise in steps, so a row that does not pay may lead to some
// that do.
Policy::Choice Policy::best_choice(int lanes, const Costs::Curve& verify,
                                   double draft_seconds) const {
  const int most = std::min(static_cast<int>(bids_.size()), limits_.rows - lanes);
  double tokens = lanes;
  Choice best{0, tokens / (verify[0] + draft_seconds)};
  for (int drafts = 1; drafts <= most; ++drafts) {
    tokens += bids_[drafts - 1].chance;
    const double speed = tokens / (verify[drafts] + draft_seconds);
    if (speed > best.tokens_per_second) best = {drafts, speed};
  }
  return best;
}

// The bids of a round to come: for every lane the same chain, as good as theirs are on average.
void Policy::bid_as_usual(std::span<const int> slots, int lookahead) {
  std::array<float, kMaxDrafts> sums{};
  for (const int slot : slots) {
    float modelled = 1;
    float copied = 1;
    for (int depth = 0; depth < kMaxDrafts; ++depth) {
      modelled *= depth < lookahead ? records_[slot][kFromModel].by_depth[depth] : 0;
      copied *= records_[slot][kFromText].by_depth[depth];
      sums[depth] += 1 - (1 - modelled) * (1 - copied);
    }
  }
  bids_.clear();
  for (const float sum : sums) {
    const float chance = sum / static_cast<float>(slots.size());
    if (chance >= kLeastChance) bids_.insert(bids_.end(), slots.size(), {chance});
  }
}

}  // namespace lockstep
