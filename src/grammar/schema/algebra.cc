#include "grammar/schema/algebra.h"

#include <iterator>

#include "grammar/grammar.h"
#include "grammar/schema/containers.h"
#include "grammar/schema/scalars.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kMaxAlternatives = 512;

void for_each_type(const auto& work) {
  work(&Shapes::numbers);
  work(&Shapes::strings);
  work(&Shapes::arrays);
  work(&Shapes::objects);
}

size_t weight(const Numbers& numbers) { return 1 + numbers.divisors.size(); }
size_t weight(const Strings& /*strings*/) { return 1; }
size_t weight(const Arrays& arrays) { return 1 + arrays.prefix.size(); }
size_t weight(const Objects& objects) {
  return 1 + objects.properties.size() + objects.patterns.size();
}

// A shape that is free stands alone.
template <class Shape>
void add(std::vector<Shape>& list, Shape shape) {
  if (!list.empty() && list.front().free()) return;
  if (shape.free()) list.clear();
  if (list.size() == kMaxAlternatives) {
    throw TooComplex(fmt::format("it makes more than {} alternatives", kMaxAlternatives));
  }
  list.push_back(std::move(shape));
}

void put_in_order(std::vector<const Value*>& scalars) {
  std::ranges::sort(scalars, scalar_before);
  const auto same = [](const Value* low, const Value* high) { return !scalar_before(low, high); };
  scalars.erase(std::ranges::unique(scalars, same).begin(), scalars.end());
}

bool has_scalar(Sets& sets, const Shapes& shapes, const Value* scalar) {
  sets.spend((1 + shapes.numbers.size() + shapes.strings.size()) * (1 + scalar->text.size() / 32));
  const auto has = [&](const auto& shape) { return holds(sets, shape, *scalar); };
  return std::ranges::binary_search(shapes.scalars, scalar, scalar_before) ||
         (scalar->kind == Kind::kNumber && std::ranges::any_of(shapes.numbers, has)) ||
         (scalar->kind == Kind::kString && std::ranges::any_of(shapes.strings, has));
}

template <class Shape>
void remove(Sets& sets, std::vector<Shape>& list, const Shape& removed, const Value& keyword) {
  std::vector<Shape> left;
  for (Shape& shape : list) {
    if (removed.free()) break;
    if (apart(sets, shape, removed)) {
      add(left, std::move(shape));
      continue;
    }
    sets.spend((weight(shape) + weight(removed)) * weight(removed));
    for (Shape& piece : minus(sets, shape, removed, keyword)) {
      sets.spend(weight(piece));
      if (!holds_nothing(sets, piece)) add(left, std::move(piece));
    }
  }
  list = std::move(left);
}

void remove_scalars(Sets& sets, Shapes& kept, const Shapes& removed, const Value& keyword) {
  std::vector<std::string> texts;
  for (const Value* scalar : removed.scalars) {
    if (!has_scalar(sets, kept, scalar)) continue;
    if (scalar->kind == Kind::kString) texts.push_back(scalar->text);
    if (scalar->kind == Kind::kNumber) {
      remove(sets, kept.numbers, Numbers{.minimum = {scalar}, .maximum = {scalar}}, keyword);
    }
  }
  if (!texts.empty() && !kept.strings.empty()) {
    remove(sets, kept.strings, Strings{sets.one_of(texts)}, keyword);
  }
  std::erase_if(kept.scalars,
                [&](const Value* scalar) { return has_scalar(sets, removed, scalar); });
}

}  // namespace

Shapes everything() {
  static const Value null{Kind::kNull, "null"};
  static const Value no{Kind::kBoolean, "false"};
  static const Value yes{Kind::kBoolean, "true"};
  return {{&null, &no, &yes}, {Numbers{}}, {Strings{}}, {Arrays{}}, {Objects{}}};
}

Shapes unite(Sets& sets, std::span<const Shapes* const> parts) {
  Shapes result;
  for (const Shapes* part : parts) {
    sets.spend(1 + part->scalars.size());
    std::ranges::copy(part->scalars, std::back_inserter(result.scalars));
    for_each_type([&](auto list) {
      for (const auto& shape : part->*list) {
        sets.spend(weight(shape));
        add(result.*list, shape);
      }
    });
  }
  put_in_order(result.scalars);
  return result;
}

Shapes intersect(Sets& sets, const Shapes& first, const Shapes& second) {
  Shapes result;
  for (const Value* scalar : first.scalars) {
    if (has_scalar(sets, second, scalar)) result.scalars.push_back(scalar);
  }
  for (const Value* scalar : second.scalars) {
    if (has_scalar(sets, first, scalar)) result.scalars.push_back(scalar);
  }
  put_in_order(result.scalars);
  for_each_type([&](auto list) {
    // Of two unions with a discriminator, few pairs meet.
    const bool sift = (first.*list).size() > 1 && (second.*list).size() > 1;
    for (const auto& one : first.*list) {
      for (const auto& other : second.*list) {
        if (sift && apart(sets, one, other)) continue;
        sets.spend(weight(one) + weight(other));
        add(result.*list, one.free() ? other : other.free() ? one : meet(sets, one, other));
      }
    }
  });
  return result;
}

void subtract(Sets& sets, Shapes& kept, const Shapes& removed, const Value& keyword) {
  blaming(keyword, [&] {
    sets.spend(1);
    for_each_type([&](auto list) {
      for (const auto& shape : removed.*list) remove(sets, kept.*list, shape, keyword);
    });
    remove_scalars(sets, kept, removed, keyword);
  });
}

bool holds_nothing(Sets& sets, const Shapes& shapes) {
  bool nothing = shapes.scalars.empty();
  for_each_type([&](auto list) {
    for (const auto& shape : shapes.*list) nothing = nothing && holds_nothing(sets, shape);
  });
  return nothing;
}

}  // namespace lockstep::grammar
