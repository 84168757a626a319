#include "grammar/text/pattern.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "grammar/grammar.h"

namespace lockstep::grammar::text {
namespace {

using Kind = Pattern::Kind;

constexpr int kDeepest = 64;
constexpr int kLargestCount = 100'000'000;  // larger ones read as this, which no budget covers

bool is_digit(int c) { return c >= '0' && c <= '9'; }
bool is_letter(int c) { return (c | 0x20) >= 'a' && (c | 0x20) <= 'z'; }
Characters only(int c) { return {{c, c}}; }
bool is_single(const Characters& set) { return set.size() == 1 && set[0].first == set[0].second; }

Pattern around(Kind kind, Pattern part) {
  Pattern whole{kind};
  whole.parts.push_back(std::move(part));
  return whole;
}

class Parser {
 public:
  Parser(std::u32string_view source, Budget& budget) : rest_(source), budget_(budget) {}

  Pattern whole() {
    Pattern pattern = choice(0);
    if (!rest_.empty()) fail("a ')' closes no group");
    return pattern;
  }

 private:
  int peek(size_t ahead = 0) const {
    return ahead < rest_.size() ? static_cast<int>(rest_[ahead]) : kNowhere;
  }

  bool skip(std::u32string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  int take(std::string_view within) {
    if (rest_.empty()) fail("the pattern ends within {}", within);
    const int c = peek();
    rest_.remove_prefix(1);
    return c;
  }

  Pattern choice(int depth) {
    if (depth > kDeepest) throw TooComplex(fmt::format("groups nest more than {} deep", kDeepest));
    Pattern options{Kind::kChoice};
    do {
      options.parts.push_back(sequence(depth));
    } while (skip(U"|"));
    return std::move(options.parts.size() == 1 ? options.parts[0] : options);
  }

  Pattern sequence(int depth) {
    Pattern all;
    while (!rest_.empty() && peek() != '|' && peek() != ')') {
      Pattern part = term(depth);
      if (part.kind == Kind::kSequence) {
        budget_.spend(part.parts.size());
        std::ranges::move(part.parts, std::back_inserter(all.parts));
      } else {
        all.parts.push_back(std::move(part));
      }
    }
    return all;
  }

  Pattern term(int depth) {
    if (quantifier()) fail("a quantifier has nothing to repeat");
    // The escapes are Python's and Rust's, whose patterns pydantic passes on.
    if (skip(U"^") || skip(U"\\A")) return {Kind::kBegin};
    if (skip(U"$") || skip(U"\\Z") || skip(U"\\z")) return {Kind::kEnd};
    Pattern item = skip(U"(") ? group(depth) : Pattern{Kind::kCharacter, {}, atom()};
    const auto counts = quantifier();
    if (!counts) return item;
    if (counts->first > counts->second) fail("a quantifier's counts are out of order");
    skip(U"?");  // laziness changes where a match ends, not whether there is one
    Pattern repeat = around(Kind::kRepeat, std::move(item));
    std::tie(repeat.least, repeat.most) = *counts;
    return repeat;
  }

  std::optional<std::pair<int, int>> quantifier() {
    if (skip(U"*")) return {{0, kUnbounded}};
    if (skip(U"+")) return {{1, kUnbounded}};
    if (skip(U"?")) return {{0, 1}};
    const std::u32string_view start = rest_;
    if (!skip(U"{")) return std::nullopt;
    const std::optional<int> least = count();
    const std::optional<int> most = skip(U",") ? count().value_or(kUnbounded) : least;
    if (most && skip(U"}")) {
      // A quantifier in some dialects, and text in ECMA-262.
      if (!least) fail("a quantifier without its lower count is not supported");
      return {{*least, *most}};
    }
    rest_ = start;
    return std::nullopt;
  }

  std::optional<int> count() {
    if (!is_digit(peek())) return std::nullopt;
    int value = 0;
    while (is_digit(peek())) value = std::min(value * 10 + take("a count") - '0', kLargestCount);
    return value;
  }

  Pattern group(int depth) {
    std::optional<Kind> look;
    if (skip(U"?=")) {
      look = Kind::kAhead;
    } else if (skip(U"?!")) {
      look = Kind::kNotAhead;
    } else if (skip(U"?<=") || skip(U"?<!")) {
      fail("lookbehind is not supported");
    } else if (skip(U"?P=")) {
      fail("back-references are not supported");
    } else if (skip(U"?<") || skip(U"?P<")) {
      name_before('>');
    } else if (!skip(U"?:") && peek() == '?') {
      fail("inline flags and other special groups are not supported");
    }
    Pattern inside = choice(depth + 1);
    take("a group");
    return look ? around(*look, std::move(inside)) : std::move(inside);
  }

  std::string name_before(int end) {
    std::string name;
    for (int c = take("a name"); c != end; c = take("a name")) {
      name.push_back(c >= ' ' && c <= '~' ? c : '?');
    }
    return name;
  }

  Characters atom() {
    if (skip(U".")) return all_but({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}});
    if (skip(U"[")) return character_class();
    if (skip(U"\\b") || skip(U"\\B")) fail("word boundaries (\\b, \\B) are not supported");
    return member();
  }

  Characters character_class() {
    const bool negated = skip(U"^");
    Characters all;
    while (!skip(U"]")) {
      Characters from = member();
      if (peek() == '-' && peek(1) != ']') {
        skip(U"-");
        const Characters to = member();
        if (is_single(from) && is_single(to)) {
          if (to < from) fail("a range of characters is out of order");
          from[0].second = to[0].first;
        } else {
          all.emplace_back('-', '-');
          all.insert(all.end(), to.begin(), to.end());
        }
      }
      all.insert(all.end(), from.begin(), from.end());
    }
    return negated ? all_but(all) : in_order(std::move(all));
  }

  Characters member() {
    const int c = take("a class");
    if (c != '\\') return only(c);
    const int letter = take("an escape");
    if (letter == 'p' || letter == 'P') {
      budget_.spend(4000);  // a look through Unicode's table
      const std::string name = skip(U"{") ? name_before('}') : "";
      const std::optional<Characters> set = property(name);
      if (!set) fail("the property \\p{{{:.40}}} is not supported", name);
      return letter == 'p' ? *set : all_but(*set);
    }
    if (std::optional<Characters> set = shorthand(letter)) return std::move(*set);
    return only(escaped(letter));
  }

  int escaped(int letter) {
    if (const size_t at = std::u32string_view(U"btnvfr").find(letter); at != std::string::npos) {
      return '\b' + at;
    }
    if (letter == 'x') return hex(2);
    if (letter == 'u') return unicode();
    if (letter == 'c' && is_letter(peek())) return take("an escape") % 32;
    if (letter == '0' && is_digit(peek())) fail("octal escapes are not supported");
    if (letter == '0') return 0;
    if (is_digit(letter) || letter == 'k') fail("back-references are not supported");
    if (is_letter(letter)) fail("the escape \\{} is not supported", static_cast<char>(letter));
    return letter;
  }

  int hex(int digits) {
    int value = 0;
    while (digits-- > 0) {
      const int c = take("an escape");
      const int digit = is_digit(c) ? c - '0' : is_letter(c) ? (c | 0x20) - 'a' + 10 : 16;
      if (digit > 15) fail("an escape lacks a hexadecimal digit");
      value = value * 16 + digit;
    }
    return value;
  }

  int unicode() {
    if (skip(U"{")) {
      int value = 0;
      do {
        value = value * 16 + hex(1);
        if (value > kLastCharacter) fail("an escape is past the last code point");
      } while (!skip(U"}"));
      return value;
    }
    const int high = hex(4);
    const std::u32string_view after = rest_;
    if (high >> 10 == 0xD800 >> 10 && skip(U"\\u") && peek() != '{') {
      const int low = hex(4);
      if (low >> 10 == 0xDC00 >> 10) return 0x10000 + ((high - 0xD800) << 10) + low - 0xDC00;
    }
    rest_ = after;
    return high;
  }

  std::u32string_view rest_;
  Budget& budget_;
};

}  // namespace

Pattern parse_pattern(std::string_view source, Budget& budget) {
  budget.spend(4 * source.size());
  const std::optional<std::u32string> characters = decoded(source);
  if (!characters) fail("the pattern is not UTF-8");
  return Parser(*characters, budget).whole();
}

std::optional<Run> as_run(std::string_view source, Budget& budget) {
  if (!source.ends_with("}$")) return std::nullopt;
  const Pattern pattern = parse_pattern(source, budget);
  const std::vector<Pattern>& parts = pattern.parts;
  const bool is_run = pattern.kind == Kind::kSequence && parts.size() == 3 &&
                      parts[0].kind == Kind::kBegin && parts[1].kind == Kind::kRepeat &&
                      parts[1].parts[0].kind == Kind::kCharacter;
  if (!is_run) return std::nullopt;
  return Run{fmt::format("{}*$", source.substr(0, source.rfind('{'))), parts[1].least,
             parts[1].most};
}

}  // namespace lockstep::grammar::text
