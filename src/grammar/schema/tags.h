#pragma once

#include "grammar/schema/schema.h"
#include "grammar/schema/writer.h"

namespace lockstep::grammar {

// The objects among the shapes, written with tags. The writer's rules are left to be defined.
Node add_tagged(Builder& builder, Sets& sets, Writer& writer, const Shapes& shapes,
                const Tags& tags);

}  // namespace lockstep::grammar
