#include "grammar/text/numerals.h"

#include <algorithm>
#include <cstdint>
#include <string>

#include "grammar/grammar.h"

namespace lockstep::grammar::text {
namespace {

int order_of(int a, int b) { return (a > b) - (a < b); }

// Compares a numeral with a bound as it is read. Orders are -1, 0 and 1.
class Comparison {
 public:
  enum class Part { kWhole, kFraction, kExponent, kNegativeExponent };

  struct Progress {
    Part part = Part::kWhole;
    int read = 0;      // digits of this part, without a whole number's leading zeros
    int order = 0;     // by the first of them that differs
    int mantissa = 0;  // its order, once the exponent has begun

    auto operator<=>(const Progress&) const = default;
  };

  Comparison(const Decimal& bound, Notation notation)
      : mantissa_(bound), exponent_(Decimal::whole(bound.point - 1)) {
    if (notation == Notation::kScientific) mantissa_.point = 1;
  }

  Progress after(Progress at, char c) const {
    if (c == '+') return at;
    if (c == '-') return {Part::kNegativeExponent, 0, 0, at.mantissa};
    if (c == 'e' || c == 'E') return {Part::kExponent, 0, 0, order(at)};
    if (c == '.') return {Part::kFraction, 0, whole_order(at, mantissa_)};
    if (at.part == Part::kFraction) {
      if (at.order == 0) at.order = order_of(c, mantissa_.digit(mantissa_.point + at.read++));
      if (at.order != 0) at.read = 0;
    } else if (at.read > 0 || c != '0') {
      const Decimal& bound = at.part == Part::kWhole ? mantissa_ : exponent_;
      if (at.order == 0) at.order = order_of(c, bound.digit(at.read));
      if (++at.read > bound.point) at = {at.part, std::max(bound.point, 0) + 1, 1, at.mantissa};
    }
    return at;
  }

  // Of the numeral that ends here.
  int order(Progress at) const {
    if (at.part == Part::kWhole) at = after(at, '.');
    if (at.part == Part::kFraction) {
      return at.order != 0 ? at.order : -(mantissa_.point + at.read < mantissa_.size());
    }
    const int sign = at.read == 0 ? 0 : at.part == Part::kExponent ? 1 : -1;
    const int by_exponent = sign == exponent_.sign() ? sign * whole_order(at, exponent_)
                                                     : order_of(sign, exponent_.sign());
    return by_exponent != 0 ? by_exponent : at.mantissa;
  }

 private:
  static int whole_order(const Progress& at, const Decimal& bound) {
    return at.read < bound.point ? -1 : at.order;
  }

  Decimal mantissa_;
  Decimal exponent_;
};

// How far a numeral is from being a multiple of FACTOR followed by some zeros.
struct Division {
  int64_t remainder = 0;  // by the factor
  int zeros = 0;          // read since the remainder became zero, as far as they are needed
  int places = kNowhere;  // digits read after the point

  auto operator<=>(const Division&) const = default;
};

}  // namespace

Automaton bounded(const Automaton& numerals, Notation notation, Side side, const Decimal& bound,
                  Budget& budget) {
  const Comparison comparison(bound, notation);
  using Key = std::pair<int, Comparison::Progress>;
  return explore(Key{numerals.start(), {}}, budget, [&](const Key& key, auto go) {
    for (const Edge& edge : numerals.edges(key.first)) {
      // Neighbouring digits mostly lead to one place, which is then looked up once.
      for (int first = edge.first, last = first; first <= edge.last; first = ++last) {
        const Comparison::Progress next = comparison.after(key.second, first);
        while (last < edge.last && comparison.after(key.second, last + 1) == next) ++last;
        go(first, last, {edge.target, next});
      }
    }
    return numerals.accepts(key.first) && comparison.order(key.second) != -static_cast<int>(side);
  });
}

Automaton multiples_of(const Decimal& divisor, Budget& budget) {
  if (divisor.size() > 9) throw TooComplex("the divisor has too many digits");
  const int64_t factor = std::stoll(divisor.digits);
  const int zeros = std::max(divisor.point - divisor.size(), 0);
  const int places = std::max(divisor.size() - divisor.point, 0);
  const auto after = [&](Division at, int digit) {
    const bool was_multiple = at.remainder == 0;
    at.remainder = (at.remainder * 10 + digit) % factor;
    at.zeros = was_multiple && digit == 0 ? std::min(at.zeros + 1, zeros) : 0;
    at.places += at.places != kNowhere;
    return at;
  };
  return explore(Division{0, zeros}, budget, [&](Division at, auto go) {
    if (at.places == kNowhere) go('.', '.', {at.remainder, at.zeros, 0});
    if (at.places == places) {
      go('0', '0', at);
    } else {
      for (int digit = 0; digit < 10; ++digit) go('0' + digit, '0' + digit, after(at, digit));
    }
    for (at.places = std::max(at.places, 0); at.places < places;) at = after(at, 0);
    return at.remainder == 0 && at.zeros == zeros;
  });
}

}  // namespace lockstep::grammar::text
