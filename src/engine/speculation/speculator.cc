#include "engine/speculation/speculator.h"

#include <algorithm>

namespace lockstep {
namespace {

Token not_among(const Followers& followers) {
  Token token = 0;
  while (std::ranges::count(followers, token, &Follower::token) > 0) ++token;
  return token;
}

}  // namespace

Speculator::Speculator(const MemoryPlan& plan, const DraftOptions& options, const Drafter* drafter)
    : capacity_(plan.capacity),
      options_(options),
      drafter_(drafter),
      policy_({.slots = capacity_.slots,
               .rows = std::min(plan.draft.reply_rows, kMostReplyRows),
               .lookahead = plan.draft.drafter.lookahead,
               .serial = plan.draft.drafter.serial}),
      slots_(capacity_.slots) {
  replying_.reserve(capacity_.slots);
  offers_.reserve(capacity_.slots);
  going_on_.reserve(capacity_.slots);
}

int Speculator::reach() const { return (drafter_ != nullptr ? 2 : 1) * capacity_.drafts + 1; }

void Speculator::start(int slot) {
  slots_[slot].levels.assign({});
  slots_[slot].leaning = {};
  policy_.start(slot);
}

void Speculator::propose(std::span<Sequence> running) {
  replying_.clear();
  offers_.clear();
  for (Sequence& sequence : running) {
    slots_[sequence.slot].sequence = &sequence;
    if (sequence.stalled || sequence.reading_prompt()) continue;
    sequence.drafts = grow_tree(forecast_of(sequence), limits_of(sequence));
    const int drafts = sequence.drafts.drafts();
    replying_.push_back(&sequence);
    offers_.push_back({std::span(sequence.drafts.chances).subspan(1, drafts), drafts});
  }
  if (adaptive()) policy_.ration(offers_);
  for (size_t i = 0; i < replying_.size(); ++i) {
    replying_[i]->drafts = lay_out(replying_[i]->drafts, offers_[i].drafts);
  }
}

void Speculator::complete(Step& step) {
  if (drafter_ != nullptr) look_ahead(step);
  if (options_.forced) force_draws(step);
}

void Speculator::look_ahead(Step& step) {
  const auto goes_on = [&](const Lane& lane) {
    const Sequence& sequence = *slots_[lane.slot].sequence;
    return lane.position + lane.rows >= sequence.prompt_size() && sequence.tokens_left() > 1;
  };
  bool newcomer = false;
  going_on_.clear();
  for (const Lane& lane : step.lanes) {
    if (!goes_on(lane)) continue;
    going_on_.push_back(lane.slot);
    newcomer = newcomer || !lane.replying;
  }
  const int lookahead =
      adaptive() ? policy_.choose_lookahead(going_on_, newcomer) : options_.width - 1;
  if (lookahead == 0) return;

  for (Lane& lane : step.lanes) {
    const Sequence& sequence = *slots_[lane.slot].sequence;
    // A block's last row lies at `end`.
    const int end = lane.position + lane.rows + lookahead;
    if (!goes_on(lane) || end >= room_of(sequence)) continue;
    lane.looks_ahead = true;
    lane.pages = std::span(sequence.pages).first(end / kPageTokens + 1);
    step.lookahead = lookahead;
  }
}

// Guesses that were not verified are forced right or wrong too, since they are scored all the same.
void Speculator::force_draws(Step& step) {
  auto output = step.outputs.begin();
  for (const Sequence* sequence : replying_) {
    for (int row = 0; row < sequence->drafts.rows; ++row, ++output) {
      const DraftTree::Path path = sequence->drafts.path_to(row);
      const Followers followers = forecast_of(*sequence).after(path);
      if (followers.empty()) continue;
      output->token = path.size() < *options_.forced ? followers[0].token : not_among(followers);
    }
  }
}

void Speculator::note_tokens(Sequence& sequence, std::span<const Token> tokens) {
  score(sequence, tokens);
  if (!sequence.lookup) return;
  for (const Token token : tokens) sequence.lookup->append(token);
}

void Speculator::score(const Sequence& sequence, std::span<const Token> tokens) {
  const int count = static_cast<int>(tokens.size());
  Forecast forecast = forecast_of(sequence);
  std::array<int, kSources> hits{};
  for (int depth = 0; depth < count; ++depth) {
    const auto right = forecast.learn(tokens.first(depth), tokens[depth]);
    for (const Source source : {kFromModel, kFromText}) {
      if (hits[source] == depth && right[source]) ++hits[source];
    }
  }
  const auto note = [&](Source source, int guessed) {
    if (guessed == 0) return;
    policy_.note_streak(sequence.slot, source, hits[source], hits[source] < guessed);
  };
  note(kFromModel, std::min(count, slots_[sequence.slot].levels.depth()));
  note(kFromText, sequence.lookup ? count : 0);
}

void Speculator::note_step(const Step& step, const PhaseSeconds& seconds) {
  Policy::Round round{.lookahead = step.lookahead, .seconds = seconds};
  for (const Lane& lane : step.lanes) {
    std::span<const DraftLevel> levels;
    if (lane.looks_ahead) levels = drafter_->levels(round.lanes_ahead++).first(step.lookahead);
    slots_[lane.slot].levels.assign(levels);
    if (lane.replying) {
      ++round.lanes;
      round.drafts += lane.rows - 1;
    } else {
      round.chunks = true;
    }
  }
  if (adaptive()) policy_.note_round(round);
}

Forecast Speculator::forecast_of(const Sequence& sequence) {
  Slot& slot = slots_[sequence.slot];
  return {slot.levels, sequence.lookup ? &*sequence.lookup : nullptr, calibration_, slot.leaning};
}

// The positions that a sequence may use in this step.
int Speculator::room_of(const Sequence& sequence) const {
  return std::min(capacity_.context, static_cast<int>(sequence.pages.size()) * kPageTokens);
}

TreeLimits Speculator::limits_of(const Sequence& sequence) const {
  TreeLimits limits{.depth = sequence.tokens_left() - 1,
                    .drafts = std::min(capacity_.drafts, room_of(sequence) - sequence.position - 1),
                    .guide = sequence.guide.get(),
                    .stop_tokens = sequence.request.stop_tokens};
  if (adaptive()) {
    limits.likeliest = limits.drafts;
    limits.least_chance = kLeastChance;
  } else {
    limits.chain = options_.width - 1;
    limits.depth = std::min(limits.depth, limits.chain);
    limits.likeliest = options_.branches;
  }
  return limits;
}

}  // namespace lockstep
