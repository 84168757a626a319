#include "grammar/text/language.h"

#include <gmock/gmock.h>

#include <string>
#include <utility>
#include <vector>

#include "grammar/grammar.h"
#include "grammar/language_runs.h"

namespace lockstep::grammar {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;
using Strings = std::vector<std::string>;

void expect_parts(const Language& language, const Strings& in, const Strings& out) {
  for (const std::string& text : in) EXPECT_TRUE(language.contains(text)) << text;
  for (const std::string& text : out) EXPECT_FALSE(language.contains(text)) << text;
}

TEST(Language, FollowsEcmaWherePythonDiffers) {
  expect_parts(Language::matching(R"(^\d\w$)"), {"1a"}, {"٣a", "1é", "1a\n"});
  expect_parts(Language::matching(R"(^\s$)"), {"\v", "\u00a0", "\ufeff"}, {"\x1c", "\u0085"});
  expect_parts(Language::matching("^.$"), {"😀"}, {"\r", "\u2028", "\xff"});
  expect_parts(Language::matching(R"(^{a}]x{1,[\b]$)"), {"{a}]x{1,\b"}, {});
  expect_parts(Language::matching(R"(\Aa\z|b\Z)"), {"a", "ab"}, {"aa", "ba"});
  EXPECT_TRUE(Language::matching(R"([]|\ud800|a^|$a)").empty());
}

TEST(Language, NamesWhatItRefuses) {
  const std::pair<const char*, const char*> cases[] = {{R"((a)\1)", "back-references"},
                                                       {R"((?<x>a)\k<x>)", "back-references"},
                                                       {"(?<=a)b", "lookbehind"},
                                                       {"^a(?=b)", "lookahead"},
                                                       {"(?!a)b", "lookahead"},
                                                       {"^(?=a)*", "lookahead"},
                                                       {R"(\bword)", "word boundaries"},
                                                       {"(?i)a", "inline flags"},
                                                       {R"(\p{Script=Han})", "Script=Han"},
                                                       {R"(a\G)", R"(\G)"},
                                                       {"a{,3}", "lower count"},
                                                       {"a{3,2}", "out of order"},
                                                       {"[z-a]", "out of order"},
                                                       {"a++", "nothing to repeat"},
                                                       {"(a", "within a group"},
                                                       {"a)", "closes no group"},
                                                       {"[a-", "within a class"},
                                                       {"\\", "within an escape"},
                                                       {R"(\u12x4)", "hexadecimal"},
                                                       {R"(\u{110000})", "last code point"},
                                                       {"\xff", "UTF-8"}};
  for (const auto& each : cases) {
    EXPECT_THAT([&] { Language::matching(each.first); },
                ThrowsMessage<Error>(HasSubstr(each.second)))
        << each.first;
  }
}

TEST(Language, RefusesWhatIsTooLarge) {
  for (const std::string& pattern :
       Strings{"(a|b)*a(a|b){30}", "(((a{99}){99}){99})", "((){99999}){99999}", "a{99999999999}",
               std::string(100'000, '('), std::string(1'000'000, 'a')}) {
    EXPECT_THROW(Language::matching(pattern), TooComplex) << pattern.substr(0, 30);
  }
  EXPECT_THROW(Language::matching("^(a{997})*$").common(Language::matching("^(a{991})*$")),
               TooComplex);
  EXPECT_THROW(Language::of(Strings{std::string(1'000'000, 'a')}), TooComplex);
}

TEST(Language, IsMinimal) {
  EXPECT_EQ(Language::matching("^(a|b|ab)*(b*|a{0,9})$").as_json(0, 9),
            Language::matching("^[ab]*$").as_json(0, 9));
  EXPECT_EQ(Language::of(Strings{"xa", "ya"}).opposite().opposite().as_json(0, 9).states.size(), 5);
}

TEST(Language, CountsLengthsWithoutStates) {
  const Machine machine = Language::any().as_json(100'000, 100'000);
  EXPECT_EQ(machine.states, Language::any().as_json(0, kUnbounded).states);
  const std::string start = '"' + std::string(99'999, 'a');
  EXPECT_EQ(run(machine, start + R"(\ud83d\ude00")"), Verdict::kAccepted);
  EXPECT_EQ(run(machine, start + '"'), Verdict::kRefused);
  EXPECT_EQ(run(machine, start + "aa"), Verdict::kRefused);
}

TEST(Language, CountsAnUnfinishedCloserAsContent) {
  const Machine machine = Language::any().as_plain(5, 5, "\n</p>");
  EXPECT_EQ(run(machine, "é\n</p\n</p>"), Verdict::kAccepted);
  EXPECT_EQ(run(machine, "abcde\n</p"), Verdict::kUnfinished);
  EXPECT_EQ(run(machine, "abcde\n</x"), Verdict::kRefused);
  // Too short if this is the closer, and too long if it is not.
  EXPECT_EQ(run(machine, "abc\n</"), Verdict::kRefused);
  EXPECT_EQ(run(machine, "abc\n<"), Verdict::kUnfinished);
  EXPECT_TRUE(Language::matching("\n</p>").as_plain(0, kUnbounded, "\n</p>").states.empty());
}

TEST(Language, KnowsTheFormatsThatPythonHasNoParserFor) {
  expect_parts(*Language::format("duration"), {"P1Y2M3DT4H5M6S", "PT36H", "P2W", "P0D"},
               {"P", "PT", "P1DT", "P1S", "P1Y2W", "P2D1Y"});
  expect_parts(*Language::format("email"), {"a.b+c@example.org", "o'neil@x-y.example"},
               {"a", ".a@b.c", "a..b@c.d", "a@-b.c", "a b@c.d", "a@b@c.d"});
  const std::string label(63, 'a');
  expect_parts(
      *Language::format("hostname"), {"localhost", "a-1.example.org", label},
      {"", "-a", "a-.b", "a..b", "a_b", label + "a", fmt::format("{0}.{0}.{0}.{0}", label)});
  const Strings broken{"http://a b", "http://a/%zz", "http://[1]", "a://b:c",
                       "a:#b#",      "1a:b",         "a:é"};
  const Strings whole{"https://me@example.org:8/a%20b?c=d/?#e", "urn:a:1", "a://[::1]",
                      "file:///a"};
  expect_parts(*Language::format("uri"), whole, broken);
  expect_parts(*Language::format("uri-reference"), whole, broken);
  const Strings relative{"", "../a:b", "//example.org", "/", "?a", "#a"};
  expect_parts(*Language::format("uri"), {}, relative);
  expect_parts(*Language::format("uri-reference"), relative, {});
  EXPECT_FALSE(Language::format("colour"));
}

}  // namespace
}  // namespace lockstep::grammar
