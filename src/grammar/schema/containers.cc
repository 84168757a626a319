#include "grammar/schema/containers.h"

#include "grammar/schema/scalars.h"

namespace lockstep::grammar {

using Property = Objects::Property;

bool holds_nothing(Sets& sets, const Arrays& arrays) {
  const size_t needed = std::min<size_t>(arrays.size.least, arrays.prefix.size() + 1);
  sets.spend(1 + needed);
  for (size_t index = 0; index < needed; ++index) {
    if (sets.surely_empty(arrays.item(index))) return true;
  }
  return arrays.size.empty();
}

bool apart(Sets& sets, const Arrays& first, const Arrays& second) {
  return holds_nothing(sets, meet(sets, first, second));
}

Arrays meet(Sets& sets, const Arrays& first, const Arrays& second) {
  Arrays result{.rest = sets.both(first.rest, second.rest),
                .size = first.size & second.size,
                .unique = first.unique ? first.unique : second.unique};
  for (size_t index = 0; index < std::max(first.prefix.size(), second.prefix.size()); ++index) {
    result.prefix.push_back(sets.both(first.item(index), second.item(index)));
  }
  sets.spend(result.prefix.size());
  return result;
}

// Each piece fails one demand of `removed`, and meets those before it.
std::vector<Arrays> minus(Sets& sets, const Arrays& kept, const Arrays& removed,
                          const Value& keyword) {
  std::vector<Arrays> pieces;
  for (const Count size : minus(kept.size, removed.size)) pieces.emplace_back(kept).size = size;
  Arrays left = kept;
  left.size = kept.size & removed.size;
  if (removed.unique && !kept.unique && left.size.most > 1) {
    fail("it needs the arrays that fail uniqueItems");
  }
  // The item after the prefixes stands for all the rest.
  const int last = std::max(kept.prefix.size(), removed.prefix.size());
  left.prefix.resize(last + 1, kept.rest);
  for (int index = 0; index <= last && index < left.size.most; ++index) {
    const Set failing = sets.without(kept.item(index), removed.item(index), keyword);
    const Set passing = sets.both(kept.item(index), removed.item(index));
    if (!sets.surely_empty(failing)) {
      if (index == last && left.size.most > last + 1 && !sets.surely_empty(passing)) {
        fail("it needs the arrays in which some item fails a schema");
      }
      sets.spend(left.prefix.size());
      Arrays& piece = pieces.emplace_back(left);
      piece.prefix[index] = failing;
      piece.size = left.size & Count{index + 1};
    }
    left.prefix[index] = passing;
  }
  return pieces;
}

Property property_of(Sets& sets, const Objects& objects, std::string_view name) {
  sets.spend((1 + objects.patterns.size()) * (1 + name.size() / 32));
  if (const auto place = objects.places.find(name); place != objects.places.end()) {
    return objects.properties[place->second];
  }
  Property property{name, objects.rest};
  for (const auto& [names, value] : objects.patterns) {
    if (names.contains(name)) property.value = sets.both(property.value, value);
  }
  return property;
}

bool holds_nothing(Sets& sets, const Objects& objects) {
  sets.spend(1 + objects.properties.size());
  int required = 0;
  for (const Property& property : objects.properties) {
    if (!property.required) continue;
    if (sets.surely_empty(property.value)) return true;
    ++required;
  }
  return (objects.size & Count{required}).empty();
}

// Constants are compared first: a discriminator settles it before any large schema is opened.
bool apart(Sets& sets, const Objects& first, const Objects& second) {
  const auto excludes = [&](const Objects& one, const Objects& other, bool listed) {
    sets.spend(1 + one.properties.size() / 8);
    return std::ranges::any_of(one.properties, [&](const Property& own) {
      return own.required && sets.listed(own.value) == listed &&
             sets.surely_empty(sets.both(own.value, property_of(sets, other, own.name).value));
    });
  };
  return (first.size & second.size).empty() || excludes(first, second, true) ||
         excludes(second, first, true) || excludes(first, second, false) ||
         excludes(second, first, false);
}

Objects meet(Sets& sets, const Objects& first, const Objects& second) {
  Objects result{.patterns = first.patterns,
                 .rest = sets.both(first.rest, second.rest),
                 .size = first.size & second.size,
                 .keyword = first.size.least > second.size.least ? first.keyword : second.keyword};
  result.patterns.insert(result.patterns.end(), second.patterns.begin(), second.patterns.end());
  for (const bool placed : {true, false}) {
    for (const Objects* side : {&first, &second}) {
      for (const Property& each : side->properties) {
        if (each.placed != placed || result.places.contains(each.name)) continue;
        const Property one = property_of(sets, first, each.name);
        const Property other = property_of(sets, second, each.name);
        result.put(
            {each.name, sets.both(one.value, other.value), one.required || other.required, placed});
      }
    }
  }
  return result;
}

std::vector<Objects> minus(Sets& sets, const Objects& kept, const Objects& removed,
                           const Value& keyword) {
  const auto covers = [&](Set value) {
    return sets.surely_empty(sets.without(kept.rest, value, keyword));
  };
  if (!covers(removed.rest) ||
      !std::ranges::all_of(removed.patterns, covers, &Objects::Pattern::value)) {
    fail("it needs the objects in which some undeclared property fails a schema");
  }
  std::vector<Objects> pieces;
  Objects left = kept;
  if (removed.size != Count{}) left.keyword = &keyword;
  for (const Count size : minus(kept.size, removed.size)) pieces.emplace_back(left).size = size;
  left.size = kept.size & removed.size;

  const auto add_piece = [&](const Property& property) {
    sets.spend(left.properties.size());
    pieces.emplace_back(left).put(property);
  };
  for (const Property& common : meet(sets, kept, removed).properties) {
    const Property own = property_of(sets, kept, common.name);
    const Property other = property_of(sets, removed, common.name);
    if (other.required && !own.required) add_piece({own.name, Set::kNone, false, own.placed});
    const Set failing = sets.without(own.value, other.value, keyword);
    if (!sets.surely_empty(failing)) add_piece({own.name, failing, true, own.placed});
    left.put({own.name, common.value, common.required, own.placed});
  }
  return pieces;
}

}  // namespace lockstep::grammar
