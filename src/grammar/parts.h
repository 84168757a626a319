// What a grammar is made of. Only the builder and the matcher look at this.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "grammar/counted_machine.h"
#include "grammar/grammar.h"

namespace lockstep::grammar {

struct Part {
  enum class Kind : uint8_t { kLiteral, kMachine, kPair, kChoice, kRepeat };

  Kind kind = Kind::kChoice;
  bool nullable = false;
  // A literal's range of Grammar::text, the index of a machine, or else a range of Grammar::links.
  int begin = 0;
  int end = 0;
  int least = 0;  // of a repeat
  int most = 0;
  int height = 0;  // the fewest frames that a matcher needs to get through it

  bool is_leaf() const { return kind == Kind::kLiteral || kind == Kind::kMachine; }
};

// Once it is finished, each part accepts something and comes before those that can begin it.
class Grammar {
 public:
  std::span<const int> children(const Part& part) const {
    if (part.is_leaf()) return {};
    return std::span(links).subspan(part.begin, part.end - part.begin);
  }
  const CountedMachine& machine(const Part& part) const { return *machines[part.begin]; }

  std::vector<Part> parts;
  std::vector<int> links;
  std::string text;
  std::vector<std::shared_ptr<const CountedMachine>> machines;
  int root = 0;
};

// The finished form of a draft, or null if its root accepts nothing.
std::shared_ptr<const Grammar> finished(const Grammar& draft, int root);

}  // namespace lockstep::grammar
