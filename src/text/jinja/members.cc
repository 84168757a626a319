// The methods of strings and mappings, and the fields of the loop and of namespaces.
#include <algorithm>
#include <charconv>

#include "text/jinja/builtins.h"
#include "text/jinja/limits.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

namespace lockstep::jinja {
namespace {

using Methods = std::map<std::string_view, Builtin>;

constexpr size_t kNotFound = std::string_view::npos;

int64_t limit_from(const Value& argument) {
  return argument.is_given() && !argument.is<None>() ? argument.count() : -1;
}

template <Side kSide>
Value strip_method(const Value& self, const Arguments& arguments) {
  const Value characters = arguments.bind("chars")[0].given_or(None{});
  if (characters.is<None>()) return strip(self.text(), kSide);
  return strip(self.text(), kSide, characters.text());
}

template <Case kCase>
Value case_method(const Value& self, const Arguments& arguments) {
  arguments.bind();
  return change_case(self.text(), kCase);
}

template <Side kSide>
bool has_affix(const Text& text, const Text& affix) {
  spend_search(affix.size());
  return kSide == Side::kLeft ? text.view().starts_with(affix.view())
                              : text.view().ends_with(affix.view());
}

template <Side kSide>
Value affix_method(const Value& self, const Arguments& arguments) {
  const auto [affix] = arguments.bind("affix");
  const auto matches = [&](const Value& one) { return has_affix<kSide>(self.text(), one.text()); };
  return affix.is<List>() ? std::ranges::any_of(affix.items(), matches) : matches(affix);
}

template <Side kSide>
Value remove_affix_method(const Value& self, const Arguments& arguments) {
  const Text affix = arguments.bind("affix")[0].text();
  const Text& text = self.text();
  if (!has_affix<kSide>(text, affix)) return self;
  return kSide == Side::kLeft ? text.slice(affix.size(), text.size())
                              : text.slice(0, text.size() - affix.size());
}

Value split_method(const Value& self, const Arguments& arguments) {
  const auto [separator, limit] = arguments.bind("sep", "maxsplit");
  if (separator.given_or(None{}).is<None>()) return split_at_spaces(self.text(), limit_from(limit));
  return split(self.text(), separator.text().view(), limit_from(limit));
}

Value splitlines_method(const Value& self, const Arguments& arguments) {
  arguments.bind();
  return split_lines(self.text());
}

Value replace_method(const Value& self, const Arguments& arguments) {
  const auto [old_part, new_part, limit] = arguments.bind("old", "new", "count");
  return replace(self.text(), old_part.text(), new_part.text(), limit_from(limit));
}

Value join_method(const Value& self, const Arguments& arguments) {
  return join(arguments.bind("items")[0].items(), self.text());
}

Value find_method(const Value& self, const Arguments& arguments) {
  const std::string_view text = self.text().view();
  const size_t found = search(text, arguments.bind("sub")[0].text().view());
  return found == kNotFound ? Integer{-1} : Integer{count_characters(text.substr(0, found))};
}

Value count_method(const Value& self, const Arguments& arguments) {
  return split(self.text(), arguments.bind("sub")[0].text().view(), -1).size() - 1;
}

// `field` is what stands between the braces: nothing, a position or a name.
const Value& format_argument(std::string_view field, const Arguments& arguments, size_t& next) {
  spend_steps(arguments.named.size());
  for (const auto& [name, value] : arguments.named) {
    if (name == field) return value;
  }
  size_t place = field.empty() ? next++ : kNotFound;
  if (std::from_chars(field.begin(), field.end(), place).ptr != field.end() ||
      place >= arguments.positional.size()) {
    fail("format() supports only {{}}, {{0}} and {{name}}, each with its argument");
  }
  return arguments.positional[place];
}

Value format_method(const Value& self, const Arguments& arguments) {
  const Text& pattern = self.text();
  const std::string_view bytes = pattern.view();
  spend_steps(bytes.size());
  Text result;
  size_t next = 0;
  for (size_t begin = 0; begin < bytes.size();) {
    const size_t brace = std::min(bytes.find_first_of("{}", begin), bytes.size());
    const bool doubled = brace + 1 < bytes.size() && bytes[brace + 1] == bytes[brace];
    result.append(pattern.slice(begin, doubled ? brace + 1 : brace));
    begin = brace + 2;
    if (doubled || brace == bytes.size()) continue;
    const size_t close = bytes.find('}', brace);
    if (close == brace || close == kNotFound) fail("format() meets a single brace");
    const std::string_view field = bytes.substr(brace + 1, close - brace - 1);
    result.append(to_text(format_argument(field, arguments, next)));
    begin = close + 1;
  }
  return result;
}

Value get_method(const Value& self, const Arguments& arguments) {
  const auto [key, fallback] = arguments.bind("key", "default");
  const Value* found = self.dict().find(key);
  return found ? *found : fallback.given_or(None{});
}

Value items_method(const Value& self, const Arguments& arguments) {
  arguments.bind();
  List pairs;
  for (const auto& [key, value] : self.dict().entries()) pairs.append(List{key, value}.as_tuple());
  return pairs;
}

Value keys_method(const Value& self, const Arguments& arguments) {
  arguments.bind();
  return self.items();
}

Value values_method(const Value& self, const Arguments& arguments) {
  arguments.bind();
  List values;
  for (const Dict::Entry& entry : self.dict().entries()) values.append(entry.second);
  return values;
}

Value cycle_method(const Value& self, const Arguments& arguments) {
  if (arguments.positional.empty()) fail("cycle() has nothing to choose from");
  return arguments.positional[self.get<Loop>()->index % arguments.positional.size()];
}

Builtin find_method_of(const Value& owner, std::string_view name) {
  static const Methods kOfText = {
      {"capitalize", case_method<Case::kCapitalized>},
      {"count", count_method},
      {"endswith", affix_method<Side::kRight>},
      {"find", find_method},
      {"format", format_method},
      {"join", join_method},
      {"lower", case_method<Case::kLower>},
      {"lstrip", strip_method<Side::kLeft>},
      {"removeprefix", remove_affix_method<Side::kLeft>},
      {"removesuffix", remove_affix_method<Side::kRight>},
      {"replace", replace_method},
      {"rstrip", strip_method<Side::kRight>},
      {"split", split_method},
      {"splitlines", splitlines_method},
      {"startswith", affix_method<Side::kLeft>},
      {"strip", strip_method<Side::kBoth>},
      {"title", case_method<Case::kTitle>},
      {"upper", case_method<Case::kUpper>},
  };
  static const Methods kOfDict = {
      {"get", get_method},
      {"items", items_method},
      {"keys", keys_method},
      {"values", values_method},
  };
  if (owner.is<Loop>()) return name == "cycle" ? cycle_method : nullptr;
  if (!owner.is<Text>() && !owner.is<Dict>()) return nullptr;
  const Methods& methods = owner.is<Text>() ? kOfText : kOfDict;
  const auto found = methods.find(name);
  return found == methods.end() ? nullptr : found->second;
}

std::optional<Value> loop_field(const Loop& loop, std::string_view name) {
  const size_t left = loop.items.size() - loop.index;
  if (name == "index0") return loop.index;
  if (name == "index") return loop.index + 1;
  if (name == "first") return loop.index == 0;
  if (name == "last") return left == 1;
  if (name == "length") return loop.items.size();
  if (name == "revindex") return left;
  if (name == "revindex0") return left - 1;
  if (name == "previtem" && loop.index > 0) return loop.items[loop.index - 1];
  if (name == "nextitem" && left > 1) return loop.items[loop.index + 1];
  return {};
}

}  // namespace

std::optional<Value> find_member(const Value& owner, std::string_view name) {
  if (const Builtin method = find_method_of(owner, name)) {
    return Function{[=](const Arguments& arguments) { return method(owner, arguments); },
                    owner.depth()};
  }
  if (const auto* loop = owner.get<Loop>()) return loop_field(*loop, name);
  if (const auto* space = owner.get<Namespace*>()) {
    spend_search(name.size());
    const auto found = (*space)->members.find(name);
    if (found != (*space)->members.end()) return found->second;
  }
  return {};
}

Value call_method(const Value& owner, std::string_view name, const Arguments& arguments) {
  return find_method_of(owner, name)(owner, arguments);
}

}  // namespace lockstep::jinja
