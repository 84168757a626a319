// The normal form of a schema: a union of shapes, each of one type.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "grammar/schema/document.h"
#include "grammar/text/language.h"

namespace lockstep::grammar {

// A set of JSON values, named by the Sets that made it.
enum class Set : int { kAll, kNone };

// How many characters, items or properties.
struct Count {
  int least = 0;
  int most = kUnbounded;

  bool operator==(const Count&) const = default;
  bool empty() const { return least > most; }
  Count operator&(Count other) const {
    return {std::max(least, other.least), std::min(most, other.most)};
  }
};

struct Numbers {
  struct Bound {
    const Value* value = nullptr;
    bool exclusive = false;
  };

  bool integers = true;
  bool fractions = true;
  Bound minimum;
  Bound maximum;
  std::vector<const Value*> divisors;
  const Value* keyword = nullptr;  // to blame, if they cannot be written

  bool free() const {
    return integers && fractions && !minimum.value && !maximum.value && divisors.empty();
  }
};

struct Strings {
  std::optional<Language> language;
  Count length;
  bool formatted = false;  // so the language may lack rare forms, and has no sound complement
  const Value* keyword = nullptr;

  bool free() const { return !language && length == Count{}; }
};

struct Arrays {
  std::vector<Set> prefix;
  Set rest = Set::kAll;
  Count size;
  const Value* unique = nullptr;  // the keyword, if it holds

  Set item(size_t index) const { return index < prefix.size() ? prefix[index] : rest; }
  bool free() const { return prefix.empty() && rest == Set::kAll && size == Count{} && !unique; }
};

struct Objects {
  struct Property {
    std::string_view name;
    Set value = Set::kAll;
    bool required = false;
    bool placed = false;  // the schema gave it a place in the order, and did not just mention it
  };
  struct Pattern {
    Language names;
    Set value;
  };

  std::vector<Property> properties;
  std::map<std::string_view, size_t> places;  // in `properties`
  // The value of any other name is in `rest`, and in that of each pattern that has the name.
  std::vector<Pattern> patterns;
  Set rest = Set::kAll;
  Count size;
  const Value* keyword = nullptr;  // behind size.least

  // Adds it, or replaces the one of its name.
  void put(const Property& property) {
    const auto [place, added] = places.emplace(property.name, properties.size());
    (added ? properties.emplace_back() : properties[place->second]) = property;
  }
  bool open() const { return patterns.empty() && rest == Set::kAll; }
  bool free() const { return properties.empty() && open() && size == Count{}; }
};

struct Shapes {
  std::vector<const Value*> scalars;  // in the order of scalar_before(), each once
  std::vector<Numbers> numbers;
  std::vector<Strings> strings;
  std::vector<Arrays> arrays;
  std::vector<Objects> objects;
};

}  // namespace lockstep::grammar
