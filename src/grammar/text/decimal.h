// Decimal numbers, held exactly.
#pragma once

#include <string>
#include <string_view>

namespace lockstep::grammar::text {

// The value is 0.DIGITS times ten to the power `point`.
struct Decimal {
  static Decimal parse(std::string_view json);  // fails unless it is a JSON number
  static Decimal shortest(double value);        // that reads back as the value, which is finite
  static Decimal whole(double value);           // all the digits of a whole number

  int sign() const { return digits.empty() ? 0 : negative ? -1 : 1; }
  int size() const { return digits.size(); }
  char digit(int place) const { return place >= 0 && place < size() ? digits[place] : '0'; }
  double rounded() const;  // may be infinite

  Decimal operator-() const { return {!negative, digits, point}; }
  bool operator<(const Decimal& other) const;

  bool negative = false;
  std::string digits;  // with no zero at either end
  int point = 0;
};

}  // namespace lockstep::grammar::text
