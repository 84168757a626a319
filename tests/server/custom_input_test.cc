#include "server/custom_input.h"

#include <gtest/gtest.h>

namespace lockstep::server {
namespace {

// With two cuts anywhere.
void expect_input(std::string_view arguments, std::string_view input) {
  for (size_t first = 0; first <= arguments.size(); ++first) {
    for (size_t second = first; second <= arguments.size(); ++second) {
      CustomInput decoder;
      std::string text = decoder.push(arguments.substr(0, first));
      text += decoder.push(arguments.substr(first, second - first));
      text += decoder.push(arguments.substr(second));
      ASSERT_EQ(text, input) << "cut at " << first << " and " << second;
    }
  }
}

TEST(CustomInput, IsTheSameHoweverTheArgumentsAreCut) {
  expect_input(R"({"input":""})", "");
  expect_input(R"({ "input" : " a:\"b\"\\\n\\u0041\u00e9\uD83D\ude00 " })",
               " a:\"b\"\\\n\\u0041é😀 ");
  expect_input(R"({"input":"\ud83d\ud83d\ude00\ude00\ud83d"})", "\uFFFD😀\uFFFD\uFFFD");
}

TEST(CustomInput, GivesTextAsSoonAsItIsCertain) {
  CustomInput decoder;
  EXPECT_EQ(decoder.push(R"({"input": "é\)"), "é");
  EXPECT_EQ(decoder.push(R"(t\u00)"), "\t");
}

TEST(CustomInput, ReadsWhatItWrote) {
  constexpr std::string_view kPatch = "*** Begin\n-\t\"a\\b\"\r\x01\n";
  expect_input(CustomInput::arguments(kPatch), kPatch);
}

}  // namespace
}  // namespace lockstep::server
