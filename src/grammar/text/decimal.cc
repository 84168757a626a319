#include "grammar/text/decimal.h"

#include <algorithm>
#include <cstdlib>
#include <tuple>

#include "grammar/grammar.h"
#include "grammar/text/search.h"

namespace lockstep::grammar::text {
namespace {

constexpr size_t kLongest = 2000;
constexpr long kFarthestExponent = 10'000;  // as far out of a double's range as any larger one

bool is_number(std::string_view text) {
  static const Automaton syntax = exactly(R"(-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?)");
  int state = syntax.start();
  for (const char c : text) state = syntax.next(state, c);
  return syntax.accepts(state);
}

}  // namespace

Decimal Decimal::parse(std::string_view json) {
  if (json.size() > kLongest) {
    throw TooComplex(fmt::format("a number has more than {} characters", kLongest));
  }
  if (!is_number(json)) fail("a bound or a divisor is not a JSON number");
  Decimal number{json[0] == '-'};
  json.remove_prefix(number.negative);
  const size_t mark = std::min(json.find_first_of("eE"), json.size());
  number.point = std::min(json.find('.'), mark);
  if (mark < json.size()) {
    const long exponent = std::strtol(std::string(json.substr(mark + 1)).c_str(), nullptr, 10);
    number.point += std::clamp(exponent, -kFarthestExponent, kFarthestExponent);
  }
  number.digits = json.substr(0, mark);
  std::erase(number.digits, '.');
  const size_t zeros = number.digits.find_first_not_of('0');
  if (zeros == std::string::npos) return {};
  number.digits = number.digits.substr(zeros, number.digits.find_last_not_of('0') + 1 - zeros);
  number.point -= zeros;
  return number;
}

Decimal Decimal::shortest(double value) { return parse(fmt::format("{}", value)); }

Decimal Decimal::whole(double value) { return parse(fmt::format("{:.0f}", value)); }

double Decimal::rounded() const {
  // Without a point, so that the locale has no say.
  const std::string text = fmt::format("{}0{}e{}", negative ? "-" : "", digits, point - size());
  return std::strtod(text.c_str(), nullptr);
}

bool Decimal::operator<(const Decimal& other) const {
  if (sign() != other.sign()) return sign() < other.sign();
  const auto mine = std::tie(point, digits);
  const auto theirs = std::tie(other.point, other.digits);
  return sign() > 0 ? mine < theirs : theirs < mine;
}

}  // namespace lockstep::grammar::text
