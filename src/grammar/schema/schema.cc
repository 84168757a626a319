#include "grammar/schema/schema.h"

#include "grammar/schema/reader.h"
#include "grammar/schema/tags.h"

namespace lockstep::grammar {
namespace {

Node add_objects(Builder& builder, std::string_view schema, const Tags* tags, size_t* steps) {
  Reader reader(schema, steps);
  Sets& sets = reader.sets();
  Writer writer(builder, sets, true);
  const Shapes shapes{.objects = sets.shapes(reader.root(true)).objects};
  const Node node = tags ? add_tagged(builder, sets, writer, shapes, *tags) : writer.value(shapes);
  writer.define_rules();
  if (builder.empty(node)) fail("no object satisfies the schema");
  return node;
}

Node add_objects_or_any(Builder& builder, std::string_view schema, const Tags* tags,
                        size_t* steps) {
  try {
    return add_objects(builder, schema, tags, steps);
  } catch (const Error&) {
    return add_objects(builder, "true", tags, steps);
  }
}

}  // namespace

Node add_schema(Builder& builder, std::string_view schema) {
  Reader reader(schema, nullptr);
  Writer writer(builder, reader.sets(), false);
  const Node node = writer.value(reader.sets().shapes(reader.root(false)));
  writer.define_rules();
  if (builder.empty(node)) fail("no value satisfies the schema");
  return node;
}

Node add_arguments(Builder& builder, std::string_view schema, size_t* steps) {
  return add_objects_or_any(builder, schema, nullptr, steps);
}

Node add_arguments(Builder& builder, std::string_view schema, const Tags& tags, size_t* steps) {
  return add_objects_or_any(builder, schema, &tags, steps);
}

}  // namespace lockstep::grammar
