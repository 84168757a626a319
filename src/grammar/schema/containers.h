// The algebra of single shapes of arrays and of objects, on the terms of scalars.h.
#pragma once

#include <string_view>
#include <vector>

#include "grammar/schema/sets.h"

namespace lockstep::grammar {

bool holds_nothing(Sets& sets, const Arrays& arrays);
bool apart(Sets& sets, const Arrays& first, const Arrays& second);
Arrays meet(Sets& sets, const Arrays& first, const Arrays& second);
std::vector<Arrays> minus(Sets& sets, const Arrays& kept, const Arrays& removed,
                          const Value& keyword);

// What the objects say of a name, whether they declare it or not.
Objects::Property property_of(Sets& sets, const Objects& objects, std::string_view name);

bool holds_nothing(Sets& sets, const Objects& objects);
bool apart(Sets& sets, const Objects& first, const Objects& second);
Objects meet(Sets& sets, const Objects& first, const Objects& second);
std::vector<Objects> minus(Sets& sets, const Objects& kept, const Objects& removed,
                           const Value& keyword);

}  // namespace lockstep::grammar
