// From a pattern to the automaton of the strings that hold a match of it.
#pragma once

#include <string_view>

#include "grammar/text/automaton.h"

namespace lockstep::grammar::text {

Automaton search_for(std::string_view pattern, Budget& budget);

// The strings that are a match from end to end. For patterns of our own.
Automaton exactly(std::string_view pattern);

}  // namespace lockstep::grammar::text
