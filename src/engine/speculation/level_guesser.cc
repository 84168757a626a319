#include "engine/speculation/level_guesser.h"

#include <algorithm>

namespace lockstep {

void LevelGuesser::assign(std::span<const DraftLevel> levels) {
  std::ranges::copy(levels, levels_.begin());
  depth_ = static_cast<int>(levels.size());
}

Guesses LevelGuesser::after(std::span<const Token> path) const {
  if (std::ssize(path) >= depth_) return {};
  int previous = 0;
  bool on_walk = true;
  if (!path.empty()) {
    const DraftLevel& before = levels_[path.size() - 1];
    on_walk = before.tokens[before.chosen] == path.back();
    previous = on_walk ? before.chosen
                       : std::ranges::find(before.tokens, path.back()) - before.tokens.begin();
    if (previous == kCandidates) return {};
  }

  const DraftLevel& level = levels_[path.size()];
  // A broken drafter's chances may be NaN.
  std::array<float, kCandidates> chances{};
  std::ranges::transform(level.chances[previous], chances.begin(),
                         [](float chance) { return chance > 0 ? std::min(chance, 1.0F) : 0; });
  Guesses guesses;
  const auto take = [&](int candidate) {
    const Token token = level.tokens[candidate];
    if (std::ranges::count(guesses, token, &Guess::token) == 0) {
      guesses.push_back({token, chances[candidate]});
    }
    chances[candidate] = 0;
  };
  if (on_walk) take(level.chosen);
  while (!guesses.full()) {
    const auto best = std::ranges::max_element(chances);
    if (*best == 0) break;
    take(best - chances.begin());
  }
  return guesses;
}

}  // namespace lockstep
