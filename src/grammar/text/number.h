// The JSON spellings of a set of numbers.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "grammar/machine.h"

namespace lockstep::grammar {

// Numbers are given as JSON writes them, so that none is rounded.
struct NumberSet {
  struct Bound {
    std::string value;
    bool exclusive = false;
  };

  bool integers = true;   // whole numbers belong to it
  bool fractions = true;  // and the others
  std::vector<Bound> minimums;
  std::vector<Bound> maximums;
  std::vector<std::string> multiples_of;
};

// Whatever it accepts is in the set, also once it is read as a double. Fails with TooComplex on a
// divisor that it cannot follow.
Machine number_machine(const NumberSet& set);

}  // namespace lockstep::grammar
