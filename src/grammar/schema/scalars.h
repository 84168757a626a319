// The algebra of single shapes of numbers and of strings. holds_nothing() and apart() are false
// when in doubt; minus() gives pieces that do not overlap, and fails if there are no exact ones.
#pragma once

#include <vector>

#include "grammar/schema/sets.h"

namespace lockstep::grammar {

// An order in which 1 and 1.0 are the same.
bool scalar_before(const Value* first, const Value* second);
bool is_whole(long double number);

bool holds(Sets& sets, const Numbers& numbers, const Value& number);
bool holds_nothing(Sets& sets, const Numbers& numbers);
bool apart(Sets& sets, const Numbers& first, const Numbers& second);
Numbers meet(Sets& sets, const Numbers& first, const Numbers& second);
std::vector<Numbers> minus(Sets& sets, const Numbers& kept, const Numbers& removed,
                           const Value& keyword);

bool holds(Sets& sets, const Strings& strings, const Value& string);
bool holds_nothing(Sets& sets, const Strings& strings);
bool apart(Sets& sets, const Strings& first, const Strings& second);
Strings meet(Sets& sets, const Strings& first, const Strings& second);
std::vector<Strings> minus(Sets& sets, const Strings& kept, const Strings& removed,
                           const Value& keyword);

// What is left of `kept` below and above `removed`.
std::vector<Count> minus(Count kept, Count removed);

}  // namespace lockstep::grammar
