#include "grammar/schema/reader.h"

#include <array>

#include "grammar/schema/algebra.h"

namespace lockstep::grammar {
namespace {

// Those that can make a value invalid. Any other is an annotation.
constexpr auto kKeywords = std::to_array<std::string_view>({"$dynamicRef",
                                                            "$recursiveRef",
                                                            "$ref",
                                                            "additionalProperties",
                                                            "allOf",
                                                            "anyOf",
                                                            "const",
                                                            "contains",
                                                            "dependencies",
                                                            "dependentRequired",
                                                            "dependentSchemas",
                                                            "enum",
                                                            "exclusiveMaximum",
                                                            "exclusiveMinimum",
                                                            "format",
                                                            "if",
                                                            "items",
                                                            "maxItems",
                                                            "maxLength",
                                                            "maxProperties",
                                                            "maximum",
                                                            "minItems",
                                                            "minLength",
                                                            "minProperties",
                                                            "minimum",
                                                            "multipleOf",
                                                            "not",
                                                            "oneOf",
                                                            "pattern",
                                                            "patternProperties",
                                                            "prefixItems",
                                                            "properties",
                                                            "propertyNames",
                                                            "required",
                                                            "type",
                                                            "unevaluatedItems",
                                                            "unevaluatedProperties",
                                                            "uniqueItems"});
static_assert(std::ranges::is_sorted(kKeywords));

bool validates(const Value* member) {
  return std::ranges::binary_search(kKeywords, std::string_view(member->key));
}

Shapes either(Sets& sets, std::span<const Shapes> parts) {
  std::vector<const Shapes*> pointers;
  for (const Shapes& part : parts) pointers.push_back(&part);
  return unite(sets, pointers);
}

}  // namespace

Reader::Reader(std::string_view text, size_t* steps)
    : document_(parse_document(text)), references_(document_), sets_(steps) {
  sets_.spend(document_.size() * 2);
}

Set Reader::set_of(const Value& schema, bool relaxed) {
  const Value* meant = &schema;
  // A bare reference is the same set as its target, which is then written once.
  for (int hops = 0; hops < 4; ++hops) {
    sets_.spend(1 + meant->members.size());
    const Value* reference = meant->find("$ref");
    if (!reference || std::ranges::count_if(meant->members, validates) > 1) break;
    sets_.spend(reference->text.size() / 8);
    const Value* target = references_.target(*reference);
    if (!target) break;
    meant = target;
  }
  if (meant->kind == Kind::kBoolean) return meant->is_true() ? Set::kAll : Set::kNone;
  if (meant->kind != Kind::kObject) {
    if (relaxed) return Set::kAll;
    fail("a schema must be an object or a boolean");
  }
  if (std::ranges::none_of(meant->members, validates)) return Set::kAll;
  const auto [entry, added] = known_.try_emplace({meant, relaxed});
  if (added) {
    entry->second = sets_.deferred([this, meant, relaxed] { return read(*meant, relaxed); },
                                   meant->find("const") || meant->find("enum"));
  }
  return entry->second;
}

Set Reader::constant(const Value& value) {
  return sets_.deferred([this, &value] { return constant_shapes(value); }, true);
}

Shapes Reader::constant_shapes(const Value& value) {
  const int size = value.members.size();
  sets_.spend(1 + size);
  if (value.kind == Kind::kArray) {
    Arrays arrays{.size = {size, size}};
    for (const Value* item : value.members) arrays.prefix.push_back(constant(*item));
    return {.arrays = {std::move(arrays)}};
  }
  if (value.kind == Kind::kObject) {
    Objects objects{.rest = Set::kNone};
    for (const Value* each : value.members) objects.put({each->key, constant(*each), true, true});
    return {.objects = {std::move(objects)}};
  }
  return {.scalars = {&value}};
}

// For the keywords that are a plain intersection with their siblings.
Shapes Reader::admitted_by(const Reading& reading, const Value& keyword) {
  if (keyword.key == "const") return constant_shapes(keyword);
  if (keyword.key == "$ref") {
    const Value* target = references_.target(keyword);
    if (!target) fail("it points to nothing within this schema");
    return sets_.shapes(reading.set_of(*target));
  }
  const std::vector<const Value*>& members = expect(keyword, Kind::kArray).members;
  if (keyword.key == "enum") {
    std::vector<Shapes> constants;
    constants.reserve(members.size());
    for (const Value* member : members) constants.push_back(constant_shapes(*member));
    return either(sets_, constants);
  }
  std::vector<const Shapes*> parts;
  parts.reserve(members.size());
  for (const Value* member : members) parts.push_back(&sets_.shapes(reading.set_of(*member)));
  return unite(sets_, parts);
}

Shapes Reader::exactly_one(const Reading& reading, const Shapes& within, const Value& keyword) {
  std::vector<const Shapes*> branches;
  branches.reserve(keyword.members.size());
  for (const Value* branch : keyword.members) branches.push_back(&exact(*branch));
  std::vector<Shapes> parts;
  for (size_t own = 0; own < branches.size(); ++own) {
    const Set branch = reading.set_of(*keyword.members[own]);
    Shapes& part = parts.emplace_back(intersect(sets_, within, sets_.shapes(branch)));
    for (size_t other = 0; other < branches.size(); ++other) {
      if (other != own) subtract(sets_, part, *branches[other], keyword);
    }
  }
  return either(sets_, parts);
}

Shapes Reader::conditional(const Reading& reading, const Shapes& within, const Value& keyword) {
  const Value* then = reading.schema.find("then");
  const Value* otherwise = reading.schema.find("else");
  if (!then && !otherwise) return within;
  std::array parts = {intersect(sets_, within, exact(keyword)), within};
  if (then) parts[0] = intersect(sets_, parts[0], sets_.shapes(reading.set_of(*then)));
  if (otherwise) parts[1] = intersect(sets_, parts[1], sets_.shapes(reading.set_of(*otherwise)));
  subtract(sets_, parts[1], exact(keyword), keyword);
  return either(sets_, parts);
}

Shapes Reader::dependent(const Reading& reading, Shapes within, const Value& keyword) {
  for (const Value* each : expect(keyword, Kind::kObject).members) {
    Shapes absent = everything();
    absent.objects.front().put({each->key, Set::kNone});
    Shapes present{.objects = {Objects{}}};
    present.objects.front().put({.name = each->key, .required = true});
    present = intersect(sets_, present,
                        each->kind == Kind::kArray ? Shapes{.objects = {requiring(*each)}}
                                                   : sets_.shapes(reading.set_of(*each)));
    within =
        intersect(sets_, within, unite(sets_, std::array<const Shapes*, 2>{&absent, &present}));
  }
  return within;
}

Shapes Reader::read(const Value& schema, bool relaxed) {
  const Reading reading{sets_, schema, relaxed,
                        [&](const Value& child) { return set_of(child, relaxed); }};
  Shapes shapes = own_shapes(reading);

  // Properties take their order from the text, so what stands before "properties" goes in front.
  Shapes before = everything();
  Shapes* side = schema.find("properties") ? &before : &shapes;
  const auto narrow = [&](const Shapes& more) { *side = intersect(sets_, *side, more); };
  for (const Value* member : schema.members) {
    const std::string& name = member->key;
    if (name == "properties") side = &shapes;
    if (name == "$ref" || name == "anyOf" || name == "const" || name == "enum") {
      reading.with(name, [&](const Value& keyword) { narrow(admitted_by(reading, keyword)); });
    } else if (name == "allOf") {
      reading.with(name, [&](const Value& keyword) {
        for (const Value* part : expect(keyword, Kind::kArray).members) {
          narrow(sets_.shapes(reading.set_of(*part)));
        }
      });
    }
  }
  shapes = intersect(sets_, before, shapes);

  // Differences come last: the narrower a set is, the likelier it is that one can be taken of it.
  for (const char* name : {"dependencies", "dependentRequired", "dependentSchemas"}) {
    reading.with(name, [&](const Value& keyword) { shapes = dependent(reading, shapes, keyword); });
  }
  reading.with("oneOf", [&](const Value& keyword) {
    // As anyOf, it is what a relaxed reading keeps if the rest fails.
    const Shapes within = shapes;
    if (relaxed) shapes = intersect(sets_, within, admitted_by(reading, keyword));
    shapes = exactly_one(reading, within, expect(keyword, Kind::kArray));
  });
  reading.with("if", [&](const Value& keyword) { shapes = conditional(reading, shapes, keyword); });
  reading.with("not", [&](const Value& keyword) {
    Shapes left = shapes;
    subtract(sets_, left, exact(keyword), keyword);
    shapes = std::move(left);
  });

  const auto unsupported = [](const Value& /*keyword*/) { fail("it is not supported"); };
  if (!shapes.arrays.empty()) reading.with("contains", unsupported);
  reading.with("$dynamicRef", unsupported);
  reading.with("$recursiveRef", unsupported);
  return shapes;
}

}  // namespace lockstep::grammar
