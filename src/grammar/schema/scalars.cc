#include "grammar/schema/scalars.h"

#include <cmath>
#include <tuple>

namespace lockstep::grammar {
namespace {

using Bound = Numbers::Bound;

// `inward` is 1 for minimums and -1 for maximums.
Bound tighter(Bound first, Bound second, int inward) {
  if (!first.value || !second.value) return first.value ? first : second;
  const long double lead = (first.value->number - second.value->number) * inward;
  return lead > 0 || (lead == 0 && first.exclusive) ? first : second;
}

bool crossed(Bound low, Bound high) {
  if (!low.value || !high.value) return false;
  return low.exclusive || high.exclusive ? low.value->number >= high.value->number
                                         : low.value->number > high.value->number;
}

// A fractional divisor is a decimal, which its double may miss by half a step.
bool divides(const Value& divisor, long double number) {
  if (is_whole(divisor.number)) return std::fmod(number, divisor.number) == 0;
  return std::abs(std::remainder(number, divisor.number)) <= std::abs(number) * 0x1p-51;
}

}  // namespace

bool scalar_before(const Value* first, const Value* second) {
  if (first->kind == Kind::kNumber && second->kind == Kind::kNumber) {
    return first->number < second->number;
  }
  return std::tie(first->kind, first->text) < std::tie(second->kind, second->text);
}

bool is_whole(long double number) { return std::floor(number) == number; }

bool holds(Sets& sets, const Numbers& numbers, const Value& number) {
  sets.spend(numbers.divisors.size());
  return (is_whole(number.number) ? numbers.integers : numbers.fractions) &&
         !crossed(numbers.minimum, {&number}) && !crossed({&number}, numbers.maximum) &&
         std::ranges::all_of(numbers.divisors,
                             [&](const Value* each) { return divides(*each, number.number); });
}

bool holds_nothing(Sets& /*sets*/, const Numbers& numbers) {
  return !(numbers.integers || numbers.fractions) || crossed(numbers.minimum, numbers.maximum);
}

bool apart(Sets& sets, const Numbers& first, const Numbers& second) {
  return holds_nothing(sets, meet(sets, first, second));
}

Numbers meet(Sets& sets, const Numbers& first, const Numbers& second) {
  sets.spend(1 + first.divisors.size() * second.divisors.size());
  Numbers result{first.integers && second.integers,
                 first.fractions && second.fractions,
                 tighter(first.minimum, second.minimum, 1),
                 tighter(first.maximum, second.maximum, -1),
                 first.divisors,
                 first.keyword ? first.keyword : second.keyword};
  for (const Value* divisor : second.divisors) {
    if (std::ranges::count(first.divisors, divisor) == 0) result.divisors.push_back(divisor);
  }
  return result;
}

std::vector<Numbers> minus(Sets& sets, const Numbers& kept, const Numbers& removed,
                           const Value& keyword) {
  for (const Value* divisor : removed.divisors) {
    const auto implies = [&](const Value* own) { return divides(*divisor, own->number); };
    if (std::ranges::none_of(kept.divisors, implies)) {
      fail("it needs the numbers that fail a multipleOf");
    }
  }
  const auto beyond = [](Bound bound) { return Bound{bound.value, !bound.exclusive}; };
  std::vector<Numbers> pieces = {
      {!removed.integers, !removed.fractions, removed.minimum, removed.maximum}};
  if (removed.minimum.value) pieces.push_back({.maximum = beyond(removed.minimum)});
  if (removed.maximum.value) pieces.push_back({.minimum = beyond(removed.maximum)});
  for (Numbers& piece : pieces) {
    piece.keyword = &keyword;
    piece = meet(sets, kept, piece);
  }
  return pieces;
}

bool holds(Sets& /*sets*/, const Strings& strings, const Value& string) {
  const auto length =
      std::ranges::count_if(string.text, [](char byte) { return (byte & 0xC0) != 0x80; });
  return length >= strings.length.least && length <= strings.length.most &&
         (!strings.language || strings.language->contains(string.text));
}

bool holds_nothing(Sets& /*sets*/, const Strings& strings) {
  return strings.length.empty() || (strings.language && strings.language->empty());
}

bool apart(Sets& sets, const Strings& first, const Strings& second) {
  return holds_nothing(sets, meet(sets, first, second));
}

Strings meet(Sets& sets, const Strings& first, const Strings& second) {
  sets.spend(1);
  Strings result{first.language ? first.language : second.language, first.length & second.length,
                 first.formatted || second.formatted,
                 first.keyword ? first.keyword : second.keyword};
  if (first.language && second.language) {
    result.language = sets.common(*first.language, *second.language);
  }
  return result;
}

std::vector<Strings> minus(Sets& sets, const Strings& kept, const Strings& removed,
                           const Value& keyword) {
  if (removed.formatted) fail("it needs the strings that fail a format");
  std::vector<Strings> pieces;
  for (const Count length : minus(kept.length, removed.length)) {
    pieces.push_back(meet(sets, kept, {.length = length, .keyword = &keyword}));
  }
  if (removed.language) {
    const Strings others{sets.opposite(*removed.language), removed.length, false, &keyword};
    pieces.push_back(meet(sets, kept, others));
  }
  return pieces;
}

std::vector<Count> minus(Count kept, Count removed) {
  std::vector<Count> pieces = {kept & Count{0, removed.least - 1}};
  if (removed.most != kUnbounded) pieces.push_back(kept & Count{removed.most + 1});
  std::erase_if(pieces, [](Count piece) { return piece.empty(); });
  return pieces;
}

}  // namespace lockstep::grammar
