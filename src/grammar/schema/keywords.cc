#include "grammar/schema/keywords.h"

#include <array>
#include <utility>

#include "grammar/schema/algebra.h"
#include "grammar/schema/containers.h"
#include "grammar/schema/scalars.h"

namespace lockstep::grammar {
namespace {

// No reply is that long.
constexpr int kEndless = 1'000'000'000;

Shapes of_types(const Value& type, bool nullable) {
  const Shapes all = everything();
  std::array<bool, 3> scalars = {nullable};  // null, false, true
  Shapes shapes;
  for (const Value* each : type.kind == Kind::kArray ? type.members : std::vector{&type}) {
    const std::string& name = expect(*each, Kind::kString).text;
    if (name == "null") {
      scalars[0] = true;
    } else if (name == "boolean") {
      scalars[1] = scalars[2] = true;
    } else if (name == "integer") {
      if (shapes.numbers.empty()) shapes.numbers = {{.fractions = false}};
    } else if (name == "number") {
      shapes.numbers = all.numbers;
    } else if (name == "string") {
      shapes.strings = all.strings;
    } else if (name == "array") {
      shapes.arrays = all.arrays;
    } else if (name == "object") {
      shapes.objects = all.objects;
    } else {
      fail("it names a type that JSON does not have");
    }
  }
  for (size_t index = 0; index < scalars.size(); ++index) {
    if (scalars[index]) shapes.scalars.push_back(all.scalars[index]);
  }
  return shapes;
}

int count_of(const Value& value) {
  const long double number = expect(value, Kind::kNumber).number;
  if (number < 0 || !is_whole(number)) fail("it must be a whole number, and not negative");
  return static_cast<int>(std::min<long double>(number, kEndless));
}

Count read_count(const Reading& reading, std::string_view least, std::string_view most) {
  Count count;
  reading.with(least, [&](const Value& value) { count.least = count_of(value); });
  reading.with(most, [&](const Value& value) { count.most = count_of(value); });
  if (count.most == kEndless) count.most = kUnbounded;
  return count;
}

void read_numbers(const Reading& reading, Numbers& numbers) {
  const auto read_bound = [&](std::string_view name, std::string_view exclusive_name, auto side) {
    const auto narrow = [&](const Value& value, bool exclusive) {
      Numbers bounded{.keyword = &value};
      bounded.*side = {&expect(value, Kind::kNumber), exclusive};
      numbers = meet(reading.sets, numbers, bounded);
    };
    bool exclusive = false;  // draft 4 has a flag where later ones have a bound
    reading.with(exclusive_name, [&](const Value& value) {
      exclusive = value.is_true();
      if (value.kind != Kind::kBoolean) narrow(value, true);
    });
    reading.with(name, [&](const Value& value) { narrow(value, exclusive); });
  };
  read_bound("minimum", "exclusiveMinimum", &Numbers::minimum);
  read_bound("maximum", "exclusiveMaximum", &Numbers::maximum);
  reading.with("multipleOf", [&](const Value& value) {
    if (expect(value, Kind::kNumber).number <= 0) fail("it must be above zero");
    numbers.divisors = {&value};
    numbers.keyword = &value;
  });
}

void read_strings(const Reading& reading, Strings& strings) {
  Sets& sets = reading.sets;
  strings.length = read_count(reading, "minLength", "maxLength");
  reading.with("format", [&](const Value& value) {
    const std::optional<Language> format = Language::format(value.text);
    if (format) strings = {format, strings.length, true, &value};
  });
  reading.with("pattern", [&](const Value& value) {
    Strings matches = sets.strings_matching(expect(value, Kind::kString).text);
    matches.keyword = &value;
    strings = meet(sets, matches, strings);
  });
  if (!strings.keyword) strings.keyword = reading.schema.find("minLength");
  if (!strings.keyword) strings.keyword = reading.schema.find("maxLength");
}

// Where no other schema applies to the same value, "unevaluated" is just "additional".
Set unevaluated(const Reading& reading, const Value& keyword) {
  const Set set = reading.set_of(keyword);
  for (const char* other :
       {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "contains"}) {
    if (set != Set::kAll && reading.schema.find(other)) fail("it stands beside {}", other);
  }
  return set;
}

void read_arrays(const Reading& reading, Arrays& arrays) {
  const Value* items = reading.schema.find("items");
  const bool old_tuple = items && items->kind == Kind::kArray;
  reading.with(old_tuple ? "items" : "prefixItems", [&](const Value& value) {
    std::vector<Set> prefix;
    for (const Value* item : expect(value, Kind::kArray).members) {
      prefix.push_back(reading.set_of(*item));
    }
    arrays.prefix = std::move(prefix);
  });
  const std::string_view rest = old_tuple ? "additionalItems" : "items";
  reading.with(rest, [&](const Value& value) { arrays.rest = reading.set_of(value); });
  reading.with("unevaluatedItems", [&](const Value& value) {
    if (!reading.schema.find(rest)) arrays.rest = unevaluated(reading, value);
  });
  reading.with("uniqueItems", [&](const Value& value) {
    if (expect(value, Kind::kBoolean).is_true()) arrays.unique = &value;
  });
  arrays.size = read_count(reading, "minItems", "maxItems");
}

Language strings_outside(Sets& sets, const Shapes& shapes) {
  std::vector<std::string> texts;
  for (const Value* scalar : shapes.scalars) {
    if (scalar->kind == Kind::kString) texts.push_back(scalar->text);
  }
  Language outside = sets.opposite(sets.one_of(texts));
  for (const Strings& strings : shapes.strings) {
    const auto [least, most] = strings.length;
    if (least > most) continue;
    const Language sized = sets.matching(
        fmt::format(R"(^[\s\S]{{{},{}}}$)", least, most == kUnbounded ? "" : std::to_string(most)));
    const Language inside = strings.language ? sets.common(*strings.language, sized) : sized;
    outside = sets.common(outside, sets.opposite(inside));
  }
  return outside;
}

void read_objects(const Reading& reading, Objects& objects) {
  Sets& sets = reading.sets;
  reading.with("properties", [&](const Value& value) {
    for (const Value* each : expect(value, Kind::kObject).members) {
      objects.put({.name = each->key, .value = reading.set_of(*each), .placed = true});
    }
  });
  reading.with("additionalProperties",
               [&](const Value& value) { objects.rest = reading.set_of(value); });
  reading.with("unevaluatedProperties", [&](const Value& value) {
    if (!reading.schema.find("additionalProperties")) objects.rest = unevaluated(reading, value);
  });
  reading.with("patternProperties", [&](const Value& value) {
    // The rest is what no pattern has, so it goes if the patterns are passed over.
    const Set rest = std::exchange(objects.rest, Set::kAll);
    Objects patterned;
    Language unmatched = Language::any();
    for (const Value* each : expect(value, Kind::kObject).members) {
      const Language names = sets.matching(each->key);
      patterned.patterns.push_back({names, reading.set_of(*each)});
      if (rest != Set::kAll) unmatched = sets.common(unmatched, sets.opposite(names));
    }
    objects = meet(sets, objects, patterned);
    if (rest != Set::kAll) objects.patterns.push_back({unmatched, rest});
  });
  reading.with("propertyNames", [&](const Value& value) {
    const Shapes& names = sets.shapes(reading.set_of(value));
    if (!names.strings.empty() && names.strings.front().free()) return;
    objects = meet(sets, objects, {.patterns = {{strings_outside(sets, names), Set::kNone}}});
  });
  reading.with("required",
               [&](const Value& value) { objects = meet(sets, objects, requiring(value)); });
  // OpenAPI and pydantic need it, although a branch that gives it a default does not require it.
  reading.with("discriminator", [&](const Value& value) {
    const Value* name = value.find("propertyName");
    if (!name || name->kind != Kind::kString) return;
    Objects tagged;
    tagged.put({.name = name->text, .required = true});
    objects = meet(sets, objects, tagged);
  });
  objects.size = read_count(reading, "minProperties", "maxProperties");
  objects.keyword = reading.schema.find("minProperties");
}

}  // namespace

void Reading::with(std::string_view name, const std::function<void(const Value&)>& work) const {
  const Value* keyword = schema.find(name);
  // Clients write null for a keyword that is not set.
  if (!keyword || (keyword->kind == Kind::kNull && name != "const")) return;
  try {
    blaming(*keyword, [&] { work(*keyword); });
  } catch (const Error&) {
    if (!relaxed) throw;
    sets.spend(Sets::kStepsOfFailure);
  }
}

const Value& expect(const Value& value, Kind kind) {
  constexpr std::array kNames = {"null",     "a boolean", "a number",
                                 "a string", "an array",  "an object"};
  if (value.kind != kind) {
    fail("it has {} in place of {}", kNames[static_cast<int>(value.kind)],
         kNames[static_cast<int>(kind)]);
  }
  return value;  // NOLINT(bugprone-return-const-ref-from-parameter): values live in the document
}

Objects requiring(const Value& names) {
  Objects objects;
  for (const Value* name : expect(names, Kind::kArray).members) {
    objects.put({.name = expect(*name, Kind::kString).text, .required = true});
  }
  return objects;
}

Shapes own_shapes(const Reading& reading) {
  Shapes shapes = everything();
  reading.with("type", [&](const Value& type) {
    const Value* nullable = reading.schema.find("nullable");
    shapes = of_types(type, nullable && nullable->is_true());
  });
  for (Numbers& numbers : shapes.numbers) read_numbers(reading, numbers);
  for (Strings& strings : shapes.strings) read_strings(reading, strings);
  for (Arrays& arrays : shapes.arrays) read_arrays(reading, arrays);
  for (Objects& objects : shapes.objects) read_objects(reading, objects);
  return shapes;
}

}  // namespace lockstep::grammar
