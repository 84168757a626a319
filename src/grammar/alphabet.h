// Most tokens are spelt with ordinary characters alone, and most places in a string take all such
// tokens, or all up to some length. Proving that is much quicker than trying each.
#pragma once

#include <bitset>
#include <optional>
#include <string_view>

#include "grammar/counted_machine.h"

namespace lockstep::grammar {

// Each holds the one before: small letters; capitals and digits; the space; what is not ASCII; most
// punctuation; '<', which begins closers, and some more.
inline constexpr int kAlphabets = 6;
inline constexpr int kLongestWord = 32;  // in characters

struct Spelling {
  int alphabet = 0;  // the first that has it, or kAlphabets if it is not a word of any
  int characters = 0;
};

Spelling spelling_of(std::string_view bytes);

// A machine goes on with the words of an alphabet that have up to `characters`. No longer one can
// follow, within the machine or past its end. Nothing is said of those that begin with `except`.
struct Cover {
  int alphabet = 0;
  int characters = 0;
  std::bitset<256> except;
};

// For the largest alphabet for which it finds one.
std::optional<Cover> find_cover(const CountedMachine& machine, CountedMachine::Position at);

}  // namespace lockstep::grammar
