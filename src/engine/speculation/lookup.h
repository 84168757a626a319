#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "engine/speculation/guesser.h"

namespace lockstep {

// Guesses that a sequence repeats itself: that what followed the longest earlier match of its end,
// and of those the latest, follows again.
//
// A hash table holds, for runs of a few lengths, the place after each one's latest occurrence. An
// entry may be overwritten, so a match is checked against the text before it counts.
class Lookup final : public Guesser {
 public:
  Lookup(std::span<const Token> prompt, int longest_reply);

  // Allocates nothing, up to the longest reply.
  void append(Token token);

  Guesses after(std::span<const Token> path) const override;

 private:
  static constexpr std::array kRunLengths{2, 3, 6, 12, 24};
  using Entries = Few<uint32_t, kRunLengths.size()>;

  Entries entries_of_runs(std::span<const Token> path) const;
  int match_length(int place, std::span<const Token> path) const;
  // The text, continued by `path`.
  Token at(size_t index, std::span<const Token> path) const {
    return index < text_.size() ? text_[index] : path[index - text_.size()];
  }

  std::vector<Token> text_;
  std::vector<int32_t> table_;  // a power of two of places in the text; zero is none
};

}  // namespace lockstep
