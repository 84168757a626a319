// From a JSON Schema to the texts that satisfy it.
#pragma once

#include <cstddef>
#include <string_view>

#include "grammar/grammar.h"

namespace lockstep::grammar {

// Fails, naming the keyword and its place, unless every text of the result satisfies the schema.
// Properties come in the schema's order. There is no whitespace before or after the value.
Node add_schema(Builder& builder, std::string_view schema);

// The arguments of a tool: always an object, and never a failure. What cannot be enforced is left
// free, and so is all of a schema that is empty, broken or too complex. The work that it took, at
// most about a million steps of a tenth of a microsecond, is added to `steps`.
Node add_arguments(Builder& builder, std::string_view schema, size_t* steps = nullptr);

// An object written as a run of  open KEY after_key VALUE closer after_value.  A value that is a
// string stands as it is, up to the first closer; any other is JSON. If after_key ends as the
// closer begins, an empty string may have that byte just once.
struct Tags {
  std::string_view open;
  std::string_view after_key;
  std::string_view closer;
  std::string_view after_value;
};

Node add_arguments(Builder& builder, std::string_view schema, const Tags& tags,
                   size_t* steps = nullptr);

}  // namespace lockstep::grammar
