// The JSON spellings of a set of numbers.
#pragma once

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

// Whatever it accepts is in the set, and within its bounds also once it is read as a double.
// Multiples are decimal: 0.07 is one of 0.01. Fails with TooComplex on a divisor with too many
// digits. Left out, of the spellings and of the set:
// - over 20 digits after the point, or before it unless a bound has as many;
// - with a divisor, exponents, and over 15 digits that matter;
// - a point or an exponent, in a set of integers;
// - an exponent after anything but one digit from 1 to 9 and its fraction, as in 10e2 or 0e0;
// - a negative zero, if the minimum is zero;
// - what is out of a double's range, or within a double's step of an exclusive bound;
// - in a set without integers, what is within 15 digits of one.
Machine number_machine(const NumberSet& set);

}  // namespace lockstep::grammar
