#include "grammar/text/number.h"

#include <gtest/gtest.h>

#include <string>

#include "grammar/grammar.h"
#include "grammar/language_runs.h"

namespace lockstep::grammar {
namespace {

TEST(Number, TakesJsonNumbersThatAreFinite) {
  const Machine machine = number_machine({});
  for (const char* text :
       {"0", "-0.0", "5.0", "1e-07", "1.5E+300", "2e0", "1.7976931348623157e308"}) {
    EXPECT_EQ(run(machine, text), Verdict::kAccepted) << text;
  }
  for (const char* text : {"01", "+1", ".5", "1.e", "--", "1e309", "1.8e308", "1e-999"}) {
    EXPECT_EQ(run(machine, text), Verdict::kRefused) << text;
  }
}

TEST(Number, CannotRunOn) {
  for (const char* start : {"1", "0.", "1e"}) {
    EXPECT_EQ(run(number_machine({}), start + std::string(21, '0')), Verdict::kRefused) << start;
  }
}

TEST(Number, KeepsAnExclusiveBoundAfterRounding) {
  const Machine machine = number_machine({.minimums = {{"0"}}, .maximums = {{"1", true}}});
  EXPECT_EQ(run(machine, "0.9999999999999999"), Verdict::kAccepted);
  EXPECT_EQ(run(machine, "0.99999999999999999"), Verdict::kRefused);
  EXPECT_EQ(run(machine, "-"), Verdict::kRefused);
}

TEST(Number, TakesTheLargestIntegerOnlyWhereItStaysExact) {
  const Machine machine = number_machine({.maximums = {{"9223372036854775807"}}});
  EXPECT_EQ(run(machine, "9223372036854775807"), Verdict::kAccepted);
  EXPECT_EQ(run(machine, "9223372036854775807.0"), Verdict::kRefused);
}

TEST(Number, HasNoStatesForAnEmptySet) {
  EXPECT_TRUE(number_machine({true, false, {{"0.1"}}, {{"0.9"}}}).states.empty());
  EXPECT_TRUE(number_machine({.minimums = {{"1e99999999999999999999"}}}).states.empty());
}

TEST(Number, RefusesWhatItCannotFollow) {
  for (const char* divisor : {"1e-999", "1e999", "99991", "12345678901"}) {
    EXPECT_THROW(number_machine({.multiples_of = {divisor}}), TooComplex) << divisor;
  }
  EXPECT_THROW(number_machine({.minimums = {{"1e18"}}, .multiples_of = {"3"}}), TooComplex);
  EXPECT_THROW(number_machine({.multiples_of = {"0"}}), Error);
  EXPECT_THROW(number_machine({.minimums = {{"1e"}}}), Error);
}

}  // namespace
}  // namespace lockstep::grammar
