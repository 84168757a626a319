// Arithmetic conditions on the spellings of numbers, which have no sign here.
#pragma once

#include "grammar/text/automaton.h"
#include "grammar/text/decimal.h"

namespace lockstep::grammar::text {

enum class Side { kAtMost = -1, kAtLeast = 1 };

// Plain: digits, and maybe a point and more of them. Scientific: the same with one digit, not zero,
// before the point, and then an exponent other than -0.
enum class Notation { kPlain, kScientific };

// Those of the numerals that are on one side of a bound above zero, or on it.
Automaton bounded(const Automaton& numerals, Notation notation, Side side, const Decimal& bound,
                  Budget& budget);

// Plain numerals of any length that are multiples of a divisor above zero.
Automaton multiples_of(const Decimal& divisor, Budget& budget);

}  // namespace lockstep::grammar::text
