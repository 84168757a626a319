// Union, intersection and difference of shapes. Each is exact, or fails.
#pragma once

#include <span>

#include "grammar/schema/sets.h"

namespace lockstep::grammar {

Shapes everything();
Shapes unite(Sets& sets, std::span<const Shapes* const> parts);
// Properties keep the order of `first`, and then that of `second`.
Shapes intersect(Sets& sets, const Shapes& first, const Shapes& second);
void subtract(Sets& sets, Shapes& kept, const Shapes& removed, const Value& keyword);
// False when in doubt.
bool holds_nothing(Sets& sets, const Shapes& shapes);

}  // namespace lockstep::grammar
