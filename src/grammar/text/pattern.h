// The syntax of ECMA-262 patterns, read by code points. As in browsers, a brace or a bracket that
// opens nothing and any escaped punctuation stand for themselves.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "grammar/text/automaton.h"
#include "grammar/text/characters.h"

namespace lockstep::grammar::text {

struct Pattern {
  enum class Kind { kCharacter, kSequence, kChoice, kRepeat, kBegin, kEnd, kAhead, kNotAhead };

  Kind kind = Kind::kSequence;
  std::vector<Pattern> parts;  // those of a sequence are not sequences
  Characters characters;       // in order, and apart
  int least = 0;
  int most = 0;
};

Pattern parse_pattern(std::string_view source, Budget& budget);

// A pattern such as ^[a-z]{1,500}$ is ^[a-z]*$ and a length, which takes no states.
struct Run {
  std::string pattern;
  int least = 0;
  int most = 0;
};

std::optional<Run> as_run(std::string_view source, Budget& budget);

}  // namespace lockstep::grammar::text
