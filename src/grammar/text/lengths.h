// Bounds on the length of an automaton's strings.
#pragma once

#include "grammar/text/automaton.h"

namespace lockstep::grammar::text {

// Whether a Machine's counters can hold the bounds: no state has a gap among the lengths of its
// ways to the end so wide that `least` to `most` fits into it.
bool countable(const Automaton& automaton, int least, int most);

// The strings within the bounds, with the count in the states.
Automaton of_length(const Automaton& automaton, int least, int most, Budget& budget);

}  // namespace lockstep::grammar::text
