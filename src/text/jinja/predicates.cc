// The tests that follow `is`.
#include "base/log.h"
#include "text/jinja/builtins.h"
#include "text/jinja/limits.h"
#include "text/jinja/operators.h"

namespace lockstep::jinja {
namespace {

using Predicate = bool (*)(const Value&);

template <class... Types>
bool is_one_of(const Value& value) {
  return (value.is<Types>() || ...);
}

bool leaves(const Value& value, const Value& divisor, Integer remainder) {
  return equal(operate(Operator::kModulo, value, divisor), remainder);
}

Predicate find_predicate(std::string_view name) {
  static const std::map<std::string_view, Predicate> kPredicates = {
      {"boolean", is_one_of<bool>},
      {"callable", [](const Value& value) { return value.function() || value.is<Undefined>(); }},
      {"defined", [](const Value& value) { return !value.is<Undefined>(); }},
      {"even", [](const Value& value) { return leaves(value, Integer{2}, 0); }},
      {"false", [](const Value& value) { return value.is<bool>() && !value.truthy(); }},
      {"float", is_one_of<double>},
      {"integer", is_one_of<Integer>},
      {"iterable", is_one_of<Text, List, Dict, Loop, Undefined>},
      {"mapping", is_one_of<Dict>},
      {"none", is_one_of<None>},
      {"number", is_one_of<bool, Integer, double>},
      {"odd", [](const Value& value) { return leaves(value, Integer{2}, 1); }},
      {"sequence", is_one_of<Text, List, Dict, Undefined>},
      {"string", is_one_of<Text>},
      {"true", [](const Value& value) { return value.is<bool>() && value.truthy(); }},
      {"undefined", is_one_of<Undefined>},
  };
  const auto found = kPredicates.find(name);
  return found == kPredicates.end() ? nullptr : found->second;
}

std::optional<Operator> find_comparison(std::string_view name) {
  using enum Operator;
  static const std::map<std::string_view, Operator> kComparisons = {
      {"==", kEqual},
      {"eq", kEqual},
      {"equalto", kEqual},
      {"!=", kNotEqual},
      {"ne", kNotEqual},
      {"in", kIn},
      {"<", kLess},
      {"lt", kLess},
      {"lessthan", kLess},
      {">", kGreater},
      {"gt", kGreater},
      {"greaterthan", kGreater},
      {"<=", kLessOrEqual},
      {"le", kLessOrEqual},
      {">=", kGreaterOrEqual},
      {"ge", kGreaterOrEqual},
  };
  const auto found = kComparisons.find(name);
  return found == kComparisons.end() ? std::nullopt : std::optional(found->second);
}

// Python promises an identity only to these.
bool is_same(const Value& value, const Value& other) {
  if (!is_one_of<bool, None>(other)) other.fail_expected("true, false or none after 'sameas'");
  return is_one_of<bool, None>(value) && equal(value, other);
}

}  // namespace

bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments) {
  spend_steps();
  if (const Predicate predicate = find_predicate(name)) {
    arguments.bind();
    return predicate(subject);
  }
  const auto [other] = arguments.bind("other");
  if (const auto op = find_comparison(name)) return operate(*op, subject, other).truthy();
  if (name == "divisibleby") return leaves(subject, other, 0);
  if (name == "sameas") return is_same(subject, other);
  fail("the test '{}' is not supported", log::printable(name.substr(0, kMaxNameBytes)));
}

}  // namespace lockstep::jinja
