#include "engine/speculation/forecast.h"

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

// A lane follows its own text within a few tokens. What all lanes share moves more slowly.
constexpr float kLaneRate = 0.2F;
constexpr float kSharedRate = 0.04F;
constexpr float kSlopeRate = 0.01F;
// No claim is taken as surer than this, so that a few outcomes can overrule any.
constexpr float kLeastDoubt = 0.01F;

float log_odds(float chance) {
  const float bounded = std::clamp(chance, kLeastDoubt, 1 - kLeastDoubt);
  return std::log(bounded / (1 - bounded));
}

float either(float one, float other) { return 1 - (1 - one) * (1 - other); }

Source source_of(Basis basis) {
  return basis == Basis::kText || basis == Basis::kDissent ? kFromText : kFromModel;
}

}  // namespace

float Calibration::chance(const Follower& follower, int depth, const Leaning& lane) const {
  const Source source = source_of(follower.basis);
  const Line& line = by_basis_[static_cast<int>(follower.basis)];
  const float sum = line.slope * follower.claim + line.offset + by_source_[source] +
                    by_depth_[source][depth] + lane[source];
  return 1 / (1 + std::exp(-sum));
}

void Calibration::learn(const Follower& follower, int depth, Leaning& lane, bool right) {
  const float error = (right ? 1.0F : 0.0F) - chance(follower, depth, lane);
  const Source source = source_of(follower.basis);
  Line& line = by_basis_[static_cast<int>(follower.basis)];
  line.slope = std::max(0.0F, line.slope + kSlopeRate * error * follower.claim);
  line.offset += kSharedRate * error;
  by_source_[source] += kSharedRate * error;
  by_depth_[source][depth] += kSharedRate * error;
  lane[source] += kLaneRate * error;
}

Followers Forecast::after(std::span<const Token> path) const {
  Followers followers = claims_after(path);
  float left = 1;
  for (Follower& follower : followers) {
    follower.chance = left * calibration_.chance(follower, static_cast<int>(path.size()), leaning_);
    left -= follower.chance;
  }
  return followers;
}

std::array<bool, kSources> Forecast::learn(std::span<const Token> path, Token token) {
  for (const Follower& follower : claims_after(path)) {
    const bool right = follower.token == token;
    calibration_.learn(follower, static_cast<int>(path.size()), leaning_, right);
    if (!right) continue;
    const Basis basis = follower.basis;
    const bool from_text = source_of(basis) == kFromText;
    return {!from_text && basis != Basis::kAlternative, from_text || basis == Basis::kAgreed};
  }
  return {};
}

Followers Forecast::claims_after(std::span<const Token> path) const {
  const Guesses modelled = model_.after(path);
  const Guesses copied = text_ != nullptr ? text_->after(path) : Guesses{};
  Followers followers;
  const auto add = [&](Token token, Basis basis, float chance) {
    followers.push_back({token, basis, log_odds(chance)});
  };
  if (modelled.empty()) {
    if (!copied.empty()) add(copied[0].token, Basis::kText, copied[0].chance);
    return followers;
  }

  const Guess& first = modelled[0];
  if (copied.empty()) {
    add(first.token, Basis::kModel, first.chance);
  } else if (copied[0].token == first.token) {
    add(first.token, Basis::kAgreed, either(first.chance, copied[0].chance));
  } else {
    add(first.token, Basis::kDisputed, first.chance);
    add(copied[0].token, Basis::kDissent, copied[0].chance);
  }
  float left = 1 - first.chance;
  for (const Guess& guess : std::span(modelled).subspan(1)) {
    if (copied.empty() || guess.token != copied[0].token) {
      add(guess.token, Basis::kAlternative, guess.chance / std::max(left, kLeastDoubt));
    }
    left -= guess.chance;
  }
  return followers;
}

}  // namespace lockstep
