// From characters to the bytes that spell them. The first byte of each character counts.
#pragma once

#include "grammar/machine.h"
#include "grammar/text/automaton.h"

namespace lockstep::grammar::text {

Machine in_utf8(const Automaton& automaton);

// Between quotes, with JSON's escapes. Where nothing but printable ASCII may come, as within the
// words of an enum, \uXXXX is left out: no writer needs it, and it costs five states a letter.
Machine in_json(const Automaton& automaton);

}  // namespace lockstep::grammar::text
