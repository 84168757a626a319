#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "text/jinja/builtins.h"
#include "text/jinja/limits.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

namespace lockstep::jinja {
namespace {

Value multiply_integers(Integer left, Integer right) {
  Integer product = 0;
  // Value refuses the stand-in as it does any other integer that is too large.
  return __builtin_mul_overflow(left, right, &product) ? Integer{1} << 64 : product;
}

Value integer_power(Integer base, Integer exponent) {
  if (exponent == 0) return Integer{1};
  const Integer half = integer_power(base, exponent / 2).integer();
  return multiply_integers(multiply_integers(half, half).integer(), exponent % 2 == 1 ? base : 1);
}

// Python's remainder has the sign of the divisor.
template <class Number>
Number floored(Number remainder, Number divisor) {
  return remainder != 0 && (remainder < 0) != (divisor < 0) ? remainder + divisor : remainder;
}

Value calculate(Operator op, const Value& left, const Value& right) {
  const double x = left.number();
  const double y = right.number();
  const bool whole = left.is_integral() && right.is_integral();
  const Integer a = whole ? left.integer() : 0;
  const Integer b = whole ? right.integer() : 0;
  if (op == Operator::kAdd) return whole ? Value(a + b) : Value(x + y);
  if (op == Operator::kSubtract) return whole ? Value(a - b) : Value(x - y);
  if (op == Operator::kMultiply) return whole ? multiply_integers(a, b) : Value(x * y);
  if (op == Operator::kPower) return whole && b >= 0 ? integer_power(a, b) : Value(std::pow(x, y));
  if (y == 0) fail("division by zero");
  if (op == Operator::kDivide) return x / y;
  if (whole) return op == Operator::kModulo ? floored(a % b, b) : (a - floored(a % b, b)) / b;
  const double remainder = floored(std::fmod(x, y), y);
  return op == Operator::kModulo ? remainder : std::round((x - remainder) / y);
}

void extend(List& list, const List& more) {
  // By index: the two may share a buffer, which moves as it grows.
  for (size_t i = 0; i < more.size(); ++i) list.append(more[i]);
}

Value add(const Value& left, const Value& right) {
  if (left.is<Text>()) {
    Text sum = left.text();
    sum.append(right.text());
    return sum;
  }
  if (!left.is<List>()) return calculate(Operator::kAdd, left, right);
  if (!right.is<List>()) right.fail_expected("a list");
  List sum = *left.get<List>();
  extend(sum, *right.get<List>());
  return sum;
}

// By doubling, so that a result beyond the limits is refused after few steps.
Value repeat(const Value& sequence, int64_t times) {
  if (times <= 0) return get_slice(sequence, Integer{0}, Integer{0}, None{});
  if (times == 1) return sequence;
  const Value half = repeat(sequence, times / 2);
  return times % 2 == 0 ? add(half, half) : add(add(half, half), sequence);
}

Value multiply(const Value& left, const Value& right) {
  if (left.is<Text>() || left.is<List>()) return repeat(left, right.count());
  if (right.is<Text>() || right.is<List>()) return repeat(right, left.count());
  return calculate(Operator::kMultiply, left, right);
}

bool contains(const Value& container, const Value& item) {
  if (const auto* text = container.get<Text>()) {
    return search(text->view(), item.text().view()) != std::string_view::npos;
  }
  if (const auto* dict = container.get<Dict>()) return dict->find(item) != nullptr;
  return std::ranges::any_of(container.items(),
                             [&](const Value& other) { return equal(item, other); });
}

bool equal_dicts(const Dict& left, const Dict& right) {
  return left.entries().size() == right.entries().size() &&
         std::ranges::all_of(left.entries(), [&](const Dict::Entry& entry) {
           const Value* other = right.find(entry.first);
           return other && equal(entry.second, *other);
         });
}

std::optional<Value> find_item(const Value& owner, const Value& key) {
  if (const auto* dict = owner.get<Dict>()) {
    const Value* found = dict->find(key);
    return found ? std::optional(*found) : std::nullopt;
  }
  if (!key.is_integral() || !(owner.is<List>() || owner.is<Text>())) return {};
  const auto size = static_cast<int64_t>(owner.length());
  const int64_t index = key.count() < 0 ? key.count() + size : key.count();
  if (index < 0 || index >= size) return {};
  if (const auto* list = owner.get<List>()) return (*list)[index];
  return get_slice(owner, Integer{index}, Integer{index + 1}, None{});
}

void require_defined(const Value& owner) {
  if (owner.is<Undefined>()) fail("cannot look into {}", owner.describe());
}

}  // namespace

Value operate(Operator op, const Value& left, const Value& right) {
  switch (op) {
    case Operator::kAdd:
      return add(left, right);
    case Operator::kMultiply:
      return multiply(left, right);
    case Operator::kConcatenate:
      return add(to_text(left), to_text(right));
    case Operator::kEqual:
      return equal(left, right);
    case Operator::kNotEqual:
      return !equal(left, right);
    case Operator::kLess:
      return compare(left, right) < 0;
    case Operator::kLessOrEqual:
      return compare(left, right) <= 0;
    case Operator::kGreater:
      return compare(left, right) > 0;
    case Operator::kGreaterOrEqual:
      return compare(left, right) >= 0;
    case Operator::kIn:
      return contains(right, left);
    case Operator::kNotIn:
      return !contains(right, left);
    default:
      if (op == Operator::kModulo && left.is<Text>()) fail("formatting with % is not supported");
      return calculate(op, left, right);
  }
}

bool equal(const Value& left, const Value& right) {
  spend_steps();
  if ((left.is_number() && right.is_number()) || (left.is<Text>() && right.is<Text>())) {
    return compare(left, right) == 0;
  }
  if (left.is<List>() && right.is<List>()) {
    const List& a = *left.get<List>();
    const List& b = *right.get<List>();
    return a.is_tuple() == b.is_tuple() && std::ranges::equal(a, b, equal);
  }
  if (left.is<Dict>() && right.is<Dict>()) return equal_dicts(left.dict(), right.dict());
  if (left.is<Namespace*>() && right.is<Namespace*>()) {
    return *left.get<Namespace*>() == *right.get<Namespace*>();
  }
  return (left.is<None>() && right.is<None>()) || (left.is<Undefined>() && right.is<Undefined>());
}

std::partial_ordering compare(const Value& left, const Value& right) {
  if (left.is<Text>() && right.is<Text>()) {
    spend_search(std::min(left.text().size(), right.text().size()));
    return left.text().view() <=> right.text().view();
  }
  spend_steps();
  if (left.is_integral() && right.is_integral()) return left.integer() <=> right.integer();
  if (left.is_number() && right.is_number()) return left.number() <=> right.number();
  if (!left.is<List>() || !right.is<List>()) {
    fail("cannot compare {} with {}", left.describe(), right.describe());
  }
  const List& a = *left.get<List>();
  const List& b = *right.get<List>();
  const auto [x, y] = std::ranges::mismatch(a, b, equal);
  return x != a.end() && y != b.end() ? compare(*x, *y) : a.size() <=> b.size();
}

Value get_attribute(const Value& owner, const Text& name) {
  require_defined(owner);
  if (auto member = find_member(owner, name.view())) return *member;
  return find_item(owner, name).value_or(Undefined{name});
}

Value get_item(const Value& owner, const Value& key) {
  require_defined(owner);
  if (auto item = find_item(owner, key)) return *item;
  if (!key.is<Text>() || key.text().empty()) {
    static const Text kItem("item");
    return Undefined{kItem};
  }
  return find_member(owner, key.text().view()).value_or(Undefined{key.text()});
}

Value get_slice(const Value& owner, const Value& start, const Value& stop, const Value& step) {
  if (!owner.is<List>() && !owner.is<Text>()) owner.fail_expected("a list or a string to slice");
  const int64_t stride = step.is<None>() ? 1 : step.count();
  if (stride == 0) fail("the step of a slice is zero");
  const auto size = static_cast<int64_t>(owner.length());
  const int64_t low = stride > 0 ? 0 : -1;
  const int64_t high = low + size;
  const auto bound = [&](const Value& given, int64_t fallback) {
    if (given.is<None>()) return fallback;
    return std::clamp(given.count() < 0 ? given.count() + size : given.count(), low, high);
  };
  const int64_t first = bound(start, stride > 0 ? low : high);
  const int64_t last = bound(stop, stride > 0 ? high : low);

  const auto* text = owner.get<Text>();
  if (text && stride == 1) {
    return text->slice(skip_characters(text->view(), first), skip_characters(text->view(), last));
  }
  const List items = owner.items();
  List chosen;
  for (int64_t i = first; stride > 0 ? i < last : i > last; i += stride) chosen.append(items[i]);
  return text ? Value(join(chosen, Text())) : Value(chosen.as_tuple(owner.get<List>()->is_tuple()));
}

}  // namespace lockstep::jinja
