// Python's operators, with Jinja's rules for what is undefined.
#pragma once

#include <compare>

#include "text/jinja/value.h"

namespace lockstep::jinja {

enum class Operator {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kPower,
  kConcatenate,
  kEqual,
  kNotEqual,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kIn,
  kNotIn,
};

Value operate(Operator op, const Value& left, const Value& right);

bool equal(const Value& left, const Value& right);
// Fails on values that have no order, such as a string and a number.
std::partial_ordering compare(const Value& left, const Value& right);

// `owner.name` prefers a method to an item, and `owner[key]` an item to a method. What is missing
// is undefined, but an undefined owner is a failure.
Value get_attribute(const Value& owner, const Text& name);
Value get_item(const Value& owner, const Value& key);
// Bounds that are left out are none.
Value get_slice(const Value& owner, const Value& start, const Value& stop, const Value& step);

}  // namespace lockstep::jinja
