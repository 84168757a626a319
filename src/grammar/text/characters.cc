#include "grammar/text/characters.h"

#include <utf8proc.h>

#include <algorithm>

#include "grammar/text/automaton.h"

namespace lockstep::grammar::text {
namespace {

constexpr std::pair<std::string_view, std::string_view> kLongNames[] = {{"Letter", "L"},
                                                                        {"Lowercase_Letter", "Ll"},
                                                                        {"Uppercase_Letter", "Lu"},
                                                                        {"Mark", "M"},
                                                                        {"Number", "N"},
                                                                        {"Decimal_Number", "Nd"},
                                                                        {"Punctuation", "P"},
                                                                        {"Symbol", "S"},
                                                                        {"Separator", "Z"},
                                                                        {"Control", "Cc"},
                                                                        {"Space_Separator", "Zs"},
                                                                        {"Currency_Symbol", "Sc"}};

// Runs of one general category, which is their target.
Edges category_runs() {
  Edges runs;
  for (int c = 0; c <= kLastCharacter; ++c) append(runs, {c, c, utf8proc_category(c)});
  return runs;
}

}  // namespace

Characters in_order(Characters ranges) {
  std::ranges::sort(ranges);
  Characters joined;
  for (const auto& [first, last] : ranges) {
    if (!joined.empty() && first <= joined.back().second + 1) {
      joined.back().second = std::max(joined.back().second, last);
    } else {
      joined.emplace_back(first, last);
    }
  }
  return joined;
}

Characters all_but(const Characters& ranges) {
  Characters rest;
  int next = 0;
  for (const auto& [first, last] : in_order(ranges)) {
    if (next < first) rest.emplace_back(next, first - 1);
    next = last + 1;
  }
  if (next <= kLastCharacter) rest.emplace_back(next, kLastCharacter);
  return rest;
}

std::optional<Characters> shorthand(int letter) {
  switch (letter) {
    case 'd':
      return Characters{{'0', '9'}};
    case 'w':
      return Characters{{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    case 's':
      return Characters{{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680},
                        {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F},
                        {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
    case 'D':
    case 'W':
    case 'S':
      return all_but(*shorthand(letter - 'A' + 'a'));
    default:
      return std::nullopt;
  }
}

std::optional<Characters> property(std::string_view name) {
  if (name == "Any") return all_but({});
  if (name == "ASCII") return Characters{{0, 0x7F}};
  for (const std::string_view prefix : {"General_Category=", "gc="}) {
    if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
  }
  for (const auto& [long_name, short_name] : kLongNames) {
    if (name == long_name) name = short_name;
  }
  static const Edges runs = category_runs();
  Characters ranges;
  for (const Edge& run : runs) {
    const std::string_view category = utf8proc_category_string(run.first);
    if (category.starts_with(name)) ranges.emplace_back(run.first, run.last);
  }
  if (name.empty() || ranges.empty()) return std::nullopt;
  return in_order(std::move(ranges));
}

std::optional<std::u32string> decoded(std::string_view text) {
  std::u32string characters;
  while (!text.empty()) {
    utf8proc_int32_t character = 0;
    const auto length = utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                                         std::ssize(text), &character);
    if (length < 0) return std::nullopt;
    characters.push_back(character);
    text.remove_prefix(length);
  }
  return characters;
}

}  // namespace lockstep::grammar::text
