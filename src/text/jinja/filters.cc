// The filters that follow `|`. Where jinja2 gives a generator, these give a list, and `safe` gives
// a plain string: adding to it does not escape the other side as HTML.
#include <algorithm>
#include <charconv>
#include <cmath>
#include <set>

#include "base/log.h"
#include "text/jinja/builtins.h"
#include "text/jinja/limits.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

namespace lockstep::jinja {
namespace {

// The whole of the text as a number, with white space around it or a plus sign before it.
template <class Number>
std::optional<Number> parse_number(const Text& text) {
  const Text stripped = strip(text, Side::kBoth);
  std::string_view digits = stripped.view();
  spend_search(digits.size());
  if (digits.starts_with('+')) digits.remove_prefix(1);
  Number number{};
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (error != std::errc() || end != digits.data() + digits.size()) return {};
  return number;
}

std::optional<double> to_float(const Value& value) {
  if (value.is<Text>()) return parse_number<double>(value.text());
  if (value.is_number() || value.is<Undefined>()) return value.number();
  return {};
}

Value float_filter(const Value& subject, const Arguments& arguments) {
  const auto number = to_float(subject);
  return number ? Value(*number) : arguments.bind("default")[0].given_or(0.0);
}

Value int_filter(const Value& subject, const Arguments& arguments) {
  const auto [fallback] = arguments.bind("default");
  if (subject.is_integral()) return subject.integer();
  if (subject.is<Text>()) {
    if (const auto whole = parse_number<int64_t>(subject.text())) return Integer{*whole};
  }
  const auto number = to_float(subject);
  if (!number || !std::isfinite(*number)) return fallback.given_or(Integer{0});
  return static_cast<Integer>(std::clamp(*number, -0x1p65, 0x1p65));
}

Value absolute(const Value& subject) {
  if (!subject.is_integral()) return std::abs(subject.number());
  return std::max(subject.integer(), -subject.integer());
}

Value default_filter(const Value& subject, const Arguments& arguments) {
  const auto [fallback, if_false] = arguments.bind("default_value", "boolean");
  const bool missing = subject.is<Undefined>() || (if_false.truthy() && !subject.truthy());
  return missing ? fallback.given_or(Text()) : subject;
}

// A width is a string, or a number of spaces.
Text indentation(const Value& width) {
  return width.is<Text>() ? width.text() : operate(Operator::kMultiply, Text(" "), width).text();
}

Value indent_filter(const Value& subject, const Arguments& arguments) {
  const auto [width, first, blank] = arguments.bind("width", "first", "blank");
  const Text margin = indentation(width.given_or(Integer{4}));
  const List lines = split_lines(operate(Operator::kAdd, subject, Text("\n")).text());
  Text result;
  for (const Value& line : lines) {
    const bool is_first = &line == lines.begin();
    if (!is_first) result.append("\n");
    if (is_first ? first.truthy() : line.truthy() || blank.truthy()) result.append(margin);
    result.append(line.text());
  }
  return result;
}

Value tojson_filter(const Value& subject, const Arguments& arguments) {
  const auto [ascii_only, indent, separators, sort_keys] =
      arguments.bind("ensure_ascii", "indent", "separators", "sort_keys");
  JsonStyle style{.ascii_only = ascii_only.truthy(), .sort_keys = sort_keys.truthy()};
  if (!indent.given_or(None{}).is<None>()) {
    style.indent = indentation(indent);
    style.after_item = Text(",");
  }
  if (separators.truthy()) {
    style.after_item = get_item(separators, Integer{0}).text();
    style.after_key = get_item(separators, Integer{1}).text();
  }
  return to_json(subject, style);
}

Value replace_filter(const Value& subject, const Arguments& arguments) {
  const auto [old_part, new_part, limit] = arguments.bind("old", "new", "count");
  return call_method(to_text(subject), "replace", {{to_text(old_part), to_text(new_part), limit}});
}

// Follows a path such as 'function.name' or 'parts.0'. Without a path it gives the item.
Value follow(Value item, const Value& path) {
  spend_steps();
  if (path.given_or(None{}).is<None>()) return item;
  if (!path.is<Text>()) return get_item(item, path);
  for (const Value& part : split(path.text(), ".", -1)) {
    const auto index = parse_number<size_t>(part.text());
    item = get_item(item, index ? Value(*index) : part);
  }
  return item;
}

List follow_each(const Value& subject, const Value& path) {
  List results;
  for (const Value& item : subject.items()) results.append(follow(item, path));
  return results;
}

Value join_filter(const Value& subject, const Arguments& arguments) {
  const auto [separator, path] = arguments.bind("d", "attribute");
  return join(follow_each(subject, path), to_text(separator));
}

Value sum_filter(const Value& subject, const Arguments& arguments) {
  const auto [path, start] = arguments.bind("attribute", "start");
  Value sum = start.given_or(Integer{0});
  for (const Value& item : follow_each(subject, path)) sum = operate(Operator::kAdd, sum, item);
  return sum;
}

Value map_filter(const Value& subject, const Arguments& arguments) {
  List results;
  if (!subject.truthy()) return results;
  if (arguments.positional.empty()) {
    const auto [path, fallback] = arguments.bind("attribute", "default");
    for (const Value& item : follow_each(subject, path)) {
      results.append(item.is<Undefined>() ? fallback.given_or(item) : item);
    }
    return results;
  }
  const std::string name(arguments.positional[0].text().view().substr(0, kMaxNameBytes));
  // It would recurse once for each of its arguments, outside the interpreter's count of levels.
  if (name == "map") fail("map('map') is not supported");
  const Arguments rest = arguments.from(1);
  // A private copy, since a filter may extend the buffer that the subject is on.
  for (const Value& item : follow_each(subject, None{})) {
    results.append(apply_filter(name, item, rest));
  }
  return results;
}

template <bool kKeep, bool kByAttribute>
Value select_filter(const Value& subject, const Arguments& arguments) {
  List results;
  if (!subject.truthy()) return results;
  const std::vector<Value>& given = arguments.positional;
  const size_t test = kByAttribute ? 1 : 0;
  if (given.size() < test) fail("the name of an attribute is missing");
  const Arguments rest = arguments.from(test + 1);
  for (const Value& item : subject.items()) {
    const Value tested = follow(item, kByAttribute ? given[0] : None{});
    const bool passes =
        given.size() > test ? apply_test(given[test].text().view(), tested, rest) : tested.truthy();
    if (passes == kKeep) results.append(item);
  }
  return results;
}

List sort_keys(const Value& subject, const Value& case_sensitive, const Value& path) {
  List keys;
  for (const Value& key : follow_each(subject, path)) {
    const bool fold = key.is<Text>() && !case_sensitive.truthy();
    keys.append(fold ? change_case(key.text(), Case::kLower) : key);
  }
  return keys;
}

List sorted(const Value& subject, bool reverse, const Value& case_sensitive, const Value& path) {
  const List items = subject.items();
  const List keys = sort_keys(items, case_sensitive, path);
  const auto precedes = [&](size_t left, size_t right) {
    const auto ordering = compare(keys[left], keys[right]);
    return reverse ? ordering > 0 : ordering < 0;
  };
  // A multiset keeps equal items in order, and is safe with keys such as NaN that have no order.
  std::multiset<size_t, decltype(precedes)> order(precedes);
  for (size_t index = 0; index < items.size(); ++index) order.insert(index);
  List results;
  for (const size_t index : order) results.append(items[index]);
  return results;
}

Value sort_filter(const Value& subject, const Arguments& arguments) {
  const auto [reverse, case_sensitive, path] =
      arguments.bind("reverse", "case_sensitive", "attribute");
  return sorted(subject, reverse.truthy(), case_sensitive, path);
}

Value dictsort_filter(const Value& subject, const Arguments& arguments) {
  const auto [case_sensitive, by, reverse] = arguments.bind("case_sensitive", "by", "reverse");
  const Integer place = equal(by, Text("value")) ? 1 : 0;
  return sorted(call_method(subject.dict(), "items", {}), reverse.truthy(), case_sensitive, place);
}

Value first(const Value& subject) { return get_item(subject.items(), Integer{0}); }

template <bool kLargest>
Value extreme_filter(const Value& subject, const Arguments& arguments) {
  const auto [case_sensitive, path] = arguments.bind("case_sensitive", "attribute");
  return first(sorted(subject, kLargest, case_sensitive, path));
}

Value unique_filter(const Value& subject, const Arguments& arguments) {
  const auto [case_sensitive, path] = arguments.bind("case_sensitive", "attribute");
  const List items = subject.items();
  const List keys = sort_keys(items, case_sensitive, path);
  // Entered backwards, each key ends up with the place where it first occurs.
  std::vector<Dict::Entry> entries;
  for (size_t i = keys.size(); i-- > 0;) entries.emplace_back(keys[i], i);
  const Dict places(std::move(entries));
  List results;
  for (size_t i = 0; i < keys.size(); ++i) {
    const Value* place = places.find(keys[i]);
    if (place && equal(*place, i)) results.append(items[i]);
  }
  return results;
}

// Unlike the method, the filter starts a word only after white space, a hyphen or a bracket.
Value title(const Value& subject) {
  const Text text = to_text(subject);
  Text result;
  size_t begin = 0;
  for (size_t end = 0; end < text.size();) {
    const auto [code, size] = character_at(text.view(), end);
    end += size;
    if (end == text.size() || is_space(code) ||
        std::u32string_view(U"-({[<").find(code) != std::u32string_view::npos) {
      result.append(change_case(text.slice(std::exchange(begin, end), end), Case::kCapitalized));
    }
  }
  return result;
}

Value last(const Value& subject) { return get_item(subject.items(), Integer{-1}); }
Value length(const Value& subject) { return subject.length(); }
Value list(const Value& subject) { return subject.items(); }
Value string(const Value& subject) { return to_text(subject); }

Value items(const Value& subject) {
  return subject.is<Undefined>() ? List() : call_method(subject.dict(), "items", {});
}

Value reverse(const Value& subject) {
  return get_slice(subject.is<Text>() ? subject : subject.items(), None{}, None{}, Integer{-1});
}

template <Value (*kFilter)(const Value&)>
Value without_arguments(const Value& subject, const Arguments& arguments) {
  arguments.bind();
  return kFilter(subject);
}

}  // namespace

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments) {
  static const std::map<std::string_view, Builtin> kFilters = {
      {"abs", without_arguments<absolute>},
      {"count", without_arguments<length>},
      {"d", default_filter},
      {"default", default_filter},
      {"dictsort", dictsort_filter},
      {"first", without_arguments<first>},
      {"float", float_filter},
      {"indent", indent_filter},
      {"int", int_filter},
      {"items", without_arguments<items>},
      {"join", join_filter},
      {"last", without_arguments<last>},
      {"length", without_arguments<length>},
      {"list", without_arguments<list>},
      {"map", map_filter},
      {"max", extreme_filter<true>},
      {"min", extreme_filter<false>},
      {"reject", select_filter<false, false>},
      {"rejectattr", select_filter<false, true>},
      {"replace", replace_filter},
      {"reverse", without_arguments<reverse>},
      {"safe", without_arguments<string>},
      {"select", select_filter<true, false>},
      {"selectattr", select_filter<true, true>},
      {"sort", sort_filter},
      {"string", without_arguments<string>},
      {"sum", sum_filter},
      {"title", without_arguments<title>},
      {"tojson", tojson_filter},
      {"unique", unique_filter},
  };
  // Filters that print their subject and call a method of the string.
  static const std::map<std::string_view, std::string_view> kMethods = {
      {"capitalize", "capitalize"},
      {"lower", "lower"},
      {"trim", "strip"},
      {"upper", "upper"},
  };
  if (const auto filter = kFilters.find(name); filter != kFilters.end()) {
    return filter->second(subject, arguments);
  }
  if (const auto method = kMethods.find(name); method != kMethods.end()) {
    return call_method(to_text(subject), method->second, arguments);
  }
  fail("the filter '{}' is not supported", log::printable(name));
}

}  // namespace lockstep::jinja
