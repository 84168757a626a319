// The keywords that speak of one type each, read into shapes.
#pragma once

#include <functional>
#include <string_view>

#include "grammar/schema/sets.h"

namespace lockstep::grammar {

// What reading one schema needs of its reader.
struct Reading {
  Sets& sets;
  const Value& schema;
  bool relaxed;  // what cannot be enforced is passed over
  std::function<Set(const Value&)> set_of;

  // Calls `work` with the keyword's value, if the schema has one. `work` changes nothing if it
  // fails.
  void with(std::string_view name, const std::function<void(const Value&)>& work) const;
};

// Fails unless the value is of that kind.
const Value& expect(const Value& value, Kind kind);
// The objects that have each of the names in an array.
Objects requiring(const Value& names);

// What `type` and the keywords of each type admit, leaving aside those that combine schemas.
Shapes own_shapes(const Reading& reading);

}  // namespace lockstep::grammar
