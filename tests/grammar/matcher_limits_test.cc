// Grammars and texts that are large, deep or ambiguous.
#include <gmock/gmock.h>

#include <string>
#include <vector>

#include "grammar/matcher.h"

namespace lockstep::grammar {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

std::string times(std::string_view text, int count) {
  std::string result;
  while (count-- > 0) result += text;
  return result;
}

// Small letters, and then a full stop.
Machine sentence(int least, int most) {
  return {{{.edges = {{'.', '.', false, 1}, {'a', 'z', true, 0}}}, {.accepts = true}}, least, most};
}

class MatcherLimits : public ::testing::Test {
 protected:
  Matcher finish(Node root) { return {b.finish(root), tokens}; }
  Node text(std::string_view bytes) { return b.literal(bytes); }

  static bool begins(Matcher& matcher, std::string_view bytes) {
    return matcher.after(matcher.start(), bytes).has_value();
  }
  static bool accepts(Matcher& matcher, std::string_view bytes) {
    const auto state = matcher.after(matcher.start(), bytes);
    return state && matcher.accepts(*state);
  }

  Builder b;
  const TokenIndex tokens{std::vector<std::string_view>{"a", "aa", ".", "a.", "[", "]"}};
};

TEST_F(MatcherLimits, CountsAreExactAndTakeNoRoom) {
  const Node root =
      b.sequence({b.machine(sentence(99'999, 100'000)), b.repeat(text("x"), 99'999, 100'000)});
  EXPECT_LT(bytes_held(*b.finish(root)), 2000);
  Matcher matcher = finish(root);
  EXPECT_FALSE(begins(matcher, times("a", 99'998) + "."));
  EXPECT_FALSE(begins(matcher, times("a", 100'001)));
  auto state = matcher.after(matcher.start(), times("a", 100'000) + "." + times("x", 99'998));
  EXPECT_FALSE(matcher.accepts(state.value()));
  state = matcher.after(*state, "xx");
  EXPECT_TRUE(matcher.accepts(state.value()));
  EXPECT_FALSE(matcher.after(*state, "x"));
}

TEST_F(MatcherLimits, ALengthThatACycleSkipsIsEmpty) {
  const auto pairs = [&](int length) {
    return b.machine({{{{{'a', 'a', true, 1}}, true}, {{{'b', 'b', true, 0}}}}, length, length});
  };
  EXPECT_TRUE(b.empty(pairs(2'000'000'001)));
  EXPECT_FALSE(b.empty(pairs(2'000'000'000)));
}

TEST_F(MatcherLimits, ChoicesThatPartOnlyAfterTheyRecurDoNotMultiply) {
  const Node value = b.declare();
  b.define(value, b.choice({text("0"), b.sequence({text("["), value, text("a]")}),
                            b.sequence({text("["), value, text("b]")})}));
  Matcher matcher = finish(value);
  EXPECT_TRUE(accepts(matcher, times("[", 1000) + "0" + times("a]b]", 500)));
  EXPECT_LT(matcher.bytes_held(), 1 << 20);
}

TEST_F(MatcherLimits, SharedNodesAreNotExpanded) {
  Node node = text("a");
  for (int level = 0; level < 200; ++level) {
    node = b.choice({b.sequence({text("["), node, node}), text("b")});
  }
  Matcher matcher = finish(node);
  EXPECT_TRUE(accepts(matcher, "[[bb[b[bb"));
  EXPECT_TRUE(begins(matcher, times("[", 200) + "aab"));
  EXPECT_FALSE(begins(matcher, times("[", 200) + "ab"));
}

TEST_F(MatcherLimits, AGrammarThatDoesNotRecurMayBeOfAnyDepth) {
  Node left = text("a");
  Node right = text("");
  for (int level = 0; level < 50'000; ++level) {
    left = b.sequence({left, text("b")});
    right = b.sequence({b.optional(text(std::to_string(level) + ",")), right});
  }
  Matcher matcher = finish(b.sequence({b.optional(left), right}));
  EXPECT_TRUE(accepts(matcher, "a" + times("b", 50'000) + "40000,7,"));
  EXPECT_FALSE(accepts(matcher, "7,8,"));
}

TEST_F(MatcherLimits, NestingStopsWhereItCanStillBeClosed) {
  const Node value = b.declare();
  const Node leaf = b.sequence({b.sequence({text("("), text("0")}), text(")")});
  b.define(value, b.choice({leaf, b.sequence({text("["), value, text("]")})}));
  Matcher matcher = finish(value);
  int depth = 0;
  for (auto state = matcher.after(matcher.start(), "["); state && depth < 10'000; ++depth) {
    state = matcher.after(*state, "[");
  }
  EXPECT_THAT(depth, ::testing::AllOf(::testing::Gt(4000), ::testing::Lt(5000)));
  EXPECT_TRUE(accepts(matcher, times("[", depth) + "(0)" + times("]", depth)));
}

TEST_F(MatcherLimits, RecursionAtTheEndIsNotNesting) {
  const Node list = b.declare();
  b.define(list, b.optional(b.sequence({text("a"), list})));
  Matcher matcher = finish(list);
  EXPECT_TRUE(accepts(matcher, times("a", 100'000)));
}

TEST_F(MatcherLimits, MemoryStaysBoundedOverALongReply) {
  const Node item = b.sequence({text("["), b.machine(sentence(2000, 2000)), text("]")});
  Matcher matcher = finish(b.sequence({b.repeat(item, 100, 100), text(".")}));
  Matcher::State state = matcher.start();
  uint32_t mask = 0;
  for (const char byte : times("[" + times("a", 2000) + ".]", 100) + ".") {
    ASSERT_FALSE(matcher.accepts(state));
    matcher.write_mask(state, {&mask, 1});
    ASSERT_TRUE(in_mask(&mask, std::string_view("a_._[]").find(byte)));
    state = matcher.settle(matcher.after(state, {&byte, 1}).value());
    ASSERT_LT(matcher.bytes_held(), 10 << 20);
  }
  EXPECT_TRUE(matcher.accepts(state));
}

TEST_F(MatcherLimits, TooManyReadingsFailAtTheSameByteWhateverIsCached) {
  const Node root = b.repeat(b.repeat(b.repeat(text("a"), 1, 1000), 1, 1000), 1, 1000);
  const auto bytes_taken = [](Matcher& matcher) {
    int taken = 0;
    try {
      for (auto state = matcher.start(); taken < 1000; ++taken) {
        state = matcher.settle(matcher.after(state, "a").value());
      }
    } catch (const TooComplex&) {
      return taken;
    }
    return -1;
  };
  Matcher matcher = finish(root);
  const int taken = bytes_taken(matcher);
  EXPECT_GT(taken, 10);
  uint32_t mask = 0;
  matcher.write_mask(matcher.start(), {&mask, 1});
  EXPECT_EQ(bytes_taken(matcher), taken);
}

// Every beginning of a token leads to a state of its own, so the steps cannot all be kept.
TEST_F(MatcherLimits, MasksAreRightWithMoreStatesThanAreCached) {
  std::vector<std::string> numbers;
  std::vector<Node> options;
  std::vector<uint32_t> expected(mask_words(100'000));
  for (Token number = 0; number < 100'000; ++number) {
    numbers.push_back(std::to_string(number) + ";");
    if (number % 7 != 0) continue;
    options.push_back(text(numbers.back()));
    add_to_mask(expected, number);
  }
  const TokenIndex index(std::vector<std::string_view>(numbers.begin(), numbers.end()));
  Matcher matcher(b.finish(b.choice(options)), index);
  std::vector<uint32_t> mask(expected.size());
  matcher.write_mask(matcher.start(), mask);
  EXPECT_EQ(mask, expected);
  EXPECT_LT(matcher.bytes_held(), 12 << 20);
}

TEST_F(MatcherLimits, AMaskOfTooMuchWorkFailsEachTime) {
  const std::string dots(100'000, '.');
  const TokenIndex index(std::vector<std::string_view>{dots});
  std::vector<Node> options;
  options.reserve(200);
  for (int most = 0; most < 200; ++most) {
    options.push_back(b.machine({{{{{'.', '.', false, 0}}, true}}, 0, most}));
  }
  Matcher matcher(b.finish(b.choice(options)), index);
  uint32_t mask = 0;
  EXPECT_THROW(matcher.write_mask(matcher.start(), {&mask, 1}), TooComplex);
  EXPECT_THROW(matcher.write_mask(matcher.start(), {&mask, 1}), TooComplex);
  EXPECT_TRUE(accepts(matcher, "..."));
}

TEST_F(MatcherLimits, RefusesWhatItCannotFollow) {
  const Node rule = b.declare();
  b.define(rule, b.choice({text("a"), b.sequence({b.optional(text("b")), rule, text("c")})}));
  EXPECT_THAT([&] { b.finish(rule); }, ThrowsMessage<Error>(HasSubstr("before its first byte")));
  EXPECT_THAT([&] { b.finish(b.repeat(text(""), 0, 2)); },
              ThrowsMessage<Error>(HasSubstr("may be empty")));
  EXPECT_THROW(text(std::string(129 << 20, 'a')), TooComplex);

  Machine chain{std::vector<Machine::State>(5000), 4000};
  for (int state = 0; state < 4999; ++state) chain.states[state].edges = {{0, 9, true, state + 1}};
  chain.states.back().accepts = true;
  EXPECT_THROW(b.machine(chain), TooComplex);

  // None of this harms what does not reach it.
  EXPECT_TRUE(b.empty(b.declare()));
  EXPECT_FALSE(b.empty(text("a")));
}

}  // namespace
}  // namespace lockstep::grammar
