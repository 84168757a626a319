// The members of an object or an array, each at most once, with separators between them.
#pragma once

#include <optional>
#include <vector>

#include "grammar/grammar.h"
#include "grammar/schema/sets.h"

namespace lockstep::grammar {

struct Listing {
  struct Entry {
    Node node;
    bool required = false;
  };

  std::vector<Entry> entries;
  bool any_order = false;     // its cost doubles with each entry
  std::optional<Node> extra;  // may follow them, any number of times
  Count size;                 // of entries and extras together
  Node separator;

  int required() const;
  bool may_be_empty() const { return size.least == 0 && required() == 0; }
};

// The lists of one member or more.
Node add_listing(Builder& builder, Sets& sets, const Listing& listing);

}  // namespace lockstep::grammar
