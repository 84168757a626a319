// From schemas to the sets of values that satisfy them.
#pragma once

#include <deque>
#include <map>
#include <string_view>
#include <utility>

#include "grammar/schema/keywords.h"
#include "grammar/schema/references.h"

namespace lockstep::grammar {

class Reader {
 public:
  Reader(std::string_view text, size_t* steps);

  Sets& sets() { return sets_; }
  // A relaxed set leaves out the keywords that cannot be enforced, and so may be larger.
  Set root(bool relaxed) { return set_of(document_.front(), relaxed); }

 private:
  Set set_of(const Value& schema, bool relaxed);
  Set constant(const Value& value);
  Shapes constant_shapes(const Value& value);
  Shapes read(const Value& schema, bool relaxed);
  Shapes admitted_by(const Reading& reading, const Value& keyword);
  Shapes exactly_one(const Reading& reading, const Shapes& within, const Value& keyword);
  Shapes conditional(const Reading& reading, const Shapes& within, const Value& keyword);
  Shapes dependent(const Reading& reading, Shapes within, const Value& keyword);
  // Only a set that is not relaxed may be taken away.
  const Shapes& exact(const Value& schema) { return sets_.shapes(set_of(schema, false)); }

  std::deque<Value> document_;
  References references_;
  Sets sets_;
  std::map<std::pair<const Value*, bool>, Set> known_;
};

}  // namespace lockstep::grammar
