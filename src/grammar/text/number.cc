#include "grammar/text/number.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <utility>

#include "grammar/grammar.h"
#include "grammar/text/numerals.h"
#include "grammar/text/search.h"
#include "grammar/text/spelling.h"

namespace lockstep::grammar {
namespace {

using text::Automaton;
using text::Budget;
using text::Decimal;
using text::Notation;
using text::Side;

constexpr int kDigits = 20;       // of any 64-bit integer, and after the point of a printed double
constexpr int kExactDigits = 15;  // that a double always keeps
constexpr int kFiniteDigits = 308;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Readers keep a numeral without a point or an exponent exact, and round any other to a double.
enum class Reading { kExact, kRounded };

// The least value that is within a minimum however the two are read. A maximum is one for the
// negated numbers.
Decimal least_allowed(const NumberSet::Bound& bound, bool negated, Reading reading) {
  Decimal written = negated ? -Decimal::parse(bound.value) : Decimal::parse(bound.value);
  const double rounded = written.rounded();
  const double above = std::nextafter(rounded, kInfinity);
  if (above == kInfinity && (bound.exclusive || rounded == kInfinity)) {
    return Decimal::parse("1e309");
  }
  if (bound.exclusive) return Decimal::shortest(above);
  if (std::abs(rounded) < 0x1p53 || std::isinf(rounded)) return written;
  if (bound.value.find_first_of(".eE") != std::string::npos) {
    return reading == Reading::kExact ? std::max(written, Decimal::whole(rounded)) : written;
  }
  if (reading == Reading::kExact || !(Decimal::whole(rounded) < written)) return written;
  return least_allowed({bound.value, true}, negated, reading);
}

// Both ends belong to it.
struct Interval {
  std::optional<Decimal> low;
  std::optional<Decimal> high;

  Interval operator-() const {
    return {high ? std::optional(-*high) : std::nullopt, low ? std::optional(-*low) : std::nullopt};
  }
};

Interval interval_of(const NumberSet& set, Reading reading) {
  const auto tightest = [&](const std::vector<NumberSet::Bound>& bounds, bool negated) {
    std::optional<Decimal> limit;
    for (const NumberSet::Bound& bound : bounds) {
      Decimal least = least_allowed(bound, negated, reading);
      if (!limit || *limit < least) limit = std::move(least);
    }
    if (limit && negated) limit = -*limit;
    return limit;
  };
  return {tightest(set.minimums, false), tightest(set.maximums, true)};
}

Automaton unsigned_within(Automaton numerals, Notation notation, const Interval& interval,
                          Budget& budget) {
  const auto& [low, high] = interval;
  if (high && high->sign() < 0) return {};
  if (high && high->sign() == 0) {
    static const Automaton zero = text::exactly("[0.]+");
    numerals = text::both(numerals, zero, budget);
  } else if (high) {
    numerals = text::bounded(numerals, notation, Side::kAtMost, *high, budget);
  }
  if (!low || low->sign() <= 0) return numerals;
  return text::bounded(numerals, notation, Side::kAtLeast, *low, budget);
}

Automaton with_minus(Automaton numerals) {
  if (numerals.states.empty()) return numerals;
  for (Automaton::State& state : numerals.states) {
    for (text::Edge& edge : state.edges) ++edge.target;
  }
  numerals.states.insert(numerals.states.begin(), {{{'-', '-', 1}}});
  return numerals;
}

// A negative zero comes only with a minimum below zero, or with none.
Automaton signed_within(const Automaton& numerals, Notation notation, const Interval& interval,
                        Budget& budget) {
  Automaton positive = unsigned_within(numerals, notation, interval, budget);
  if (interval.low && interval.low->sign() >= 0) return positive;
  const Automaton negative = with_minus(unsigned_within(numerals, notation, -interval, budget));
  return text::either(positive, negative, budget);
}

Automaton scientific(const Decimal& largest) {
  Budget budget;
  return unsigned_within(
      text::exactly(fmt::format(
          R"([1-9](\.\d{{1,{}}})?[eE](\+?\d{{1,3}}|-(0?0?[1-9]|0?[1-9]\d|[1-9]\d\d)))", kDigits)),
      Notation::kScientific,
      {Decimal::shortest(std::numeric_limits<double>::denorm_min()), largest}, budget);
}

// Plain numerals with a fraction that no rounding takes away.
Automaton never_whole() {
  // A fraction whose first digits are neither all zeros nor all nines.
  const auto apart = [](int digits) {
    return fmt::format(R"((0{{0,{0}}}[1-8]|0{{1,{0}}}9|9{{1,{0}}}[0-8])\d*|9{{1,{1}}}0*)",
                       digits - 1, digits);
  };
  std::string forms = fmt::format(R"(0\.(0+[1-9]\d*|{}))", apart(kExactDigits));
  for (int whole = 1; whole < kExactDigits - 1; ++whole) {
    forms += fmt::format(R"(|[1-9]\d{{{}}}\.({}))", whole - 1, apart(kExactDigits - whole));
  }
  return text::exactly(forms + R"(|[1-9]\d{13}\.([1-8]\d*|90*))");
}

int places_of(const Decimal& number) { return std::max(number.size() - number.point, 0); }

Decimal checked_divisor(const std::string& written) {
  Decimal divisor = Decimal::parse(written);
  if (divisor.sign() <= 0) fail("a divisor must be above zero");
  if (places_of(divisor) < kExactDigits && divisor.point <= kExactDigits) return divisor;
  throw TooComplex(fmt::format("the multiples of {:.40} are not exact as doubles", written));
}

}  // namespace

Machine number_machine(const NumberSet& set) {
  Budget budget;
  budget.spend(100 * (set.minimums.size() + set.maximums.size()));
  const Interval exact = interval_of(set, Reading::kExact);
  const Interval rounded = interval_of(set, Reading::kRounded);

  int digits = kDigits;
  for (const std::optional<Decimal>& end : {exact.low, exact.high}) {
    if (end) digits = std::clamp(end->point + 1, digits, kFiniteDigits);
  }
  Automaton multiples = text::everything();
  for (const std::string& written : set.multiples_of) {
    const Decimal divisor = checked_divisor(written);
    digits = std::min(digits, kExactDigits - (set.fractions ? places_of(divisor) : 0));
    multiples = text::both(multiples, text::multiples_of(divisor, budget), budget);
  }
  const std::string whole = fmt::format(R"((0|[1-9]\d{{0,{}}}))", digits - 1);

  Automaton all;
  const auto add = [&](const Automaton& numerals, Notation notation, const Interval& interval) {
    all = text::either(all, signed_within(numerals, notation, interval, budget), budget);
  };
  if (set.integers) add(text::exactly(whole), Notation::kPlain, exact);
  if (set.fractions) {
    Automaton plain = text::exactly(fmt::format(R"({}\.\d{{1,{}}})", whole, kDigits));
    if (!set.integers) {
      static const Automaton fractions = never_whole();
      plain = text::both(plain, fractions, budget);
    }
    add(plain, Notation::kPlain, rounded);
  }
  if (!set.multiples_of.empty()) {
    for (const Interval& side : {exact, -exact}) {
      if (side.low && side.low->sign() > 0 && side.low->point > digits) {
        throw TooComplex("its multiples are too large to be exact as doubles");
      }
    }
    all = text::both(all, text::either(multiples, with_minus(multiples), budget), budget);
  } else if (set.fractions) {
    static const Automaton finite =
        scientific(Decimal::shortest(std::numeric_limits<double>::max()));
    static const Automaton small = scientific(Decimal::parse("0.9"));
    add(set.integers ? finite : small, Notation::kScientific, rounded);
  }
  return text::in_utf8(all);
}

}  // namespace lockstep::grammar
