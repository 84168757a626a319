#include <random>

#include "chat/guide_reply.h"
#include "chat/reply_parser.h"

namespace lockstep::testing {
namespace {

using Mode = ToolChoice::Mode;

// Mostly pieces that cross or fake a boundary, cut in either way, and otherwise any allowed token.
// The masks along each piece are asked for as drafts first, and must be the same once it is
// written.
void wander(Reply& reply, std::mt19937& random) {
  std::vector<std::string> pieces = {"<think>", "</think>", "<tool_call>", "\n",
                                     "\n\n",    "```",      "a 🎉",        "</thi",
                                     "<tool_c", "<|mask|>", "\"",          "}",
                                     "]",       "\":1",     "<",           "\n</parameter>",
                                     ">\n",     "{\"",      "</function>", "<function=go>"};
  pieces.insert(pieces.end(), kStraddlers.begin(), kStraddlers.end());
  pieces.insert(pieces.end(), {"\n" + call("go", "Rome"), "So. " + call("go", "Rome"), "So."});
  while (reply.tokens().size() < 30 || random() % 2 == 0 || !reply.allows(kEnd)) {
    const std::string& piece = pieces[random() % pieces.size()];
    Tokens next = random() % 3 == 0 ? reply.spell(piece) : reply.encode(piece);
    if (random() % 8 == 0 || !reply.could(next)) {
      Tokens options = reply.options();
      std::erase_if(options, [](Token token) { return token == kEnd || token == kEndOfText; });
      if (options.empty()) break;
      next = {options[random() % options.size()]};
    }
    const Tokens foreseen = reply.options(next);
    reply.write(next);
    ASSERT_FALSE(foreseen.empty()) << reply.text();
    ASSERT_EQ(reply.options(), foreseen) << reply.text();
    if (random() % 3 == 0) {
      ASSERT_EQ(reply.allowed(), foreseen) << reply.text();
    }
    ASSERT_LT(reply.tokens().size(), 5000U) << reply.text();
  }
  reply.write({kEnd});
}

void expect_kept(const Wishes& wishes, const Parsed& got) {
  const ToolChoice& choice = wishes.choice;
  const bool required = choice.mode == Mode::kRequired;
  EXPECT_FALSE(got.end.call_cut);
  EXPECT_GE(got.calls.size(), required ? 1U : 0U);
  EXPECT_LE(got.calls.size(), choice.mode == Mode::kNone ? 0 : choice.single ? 1 : SIZE_MAX);
  for (const ToolCall& made : got.calls) {
    EXPECT_THAT(made.name, ::testing::MatchesRegex(choice.names.empty() ? "go|gossip" : "go"));
    if (required || (made.name == "go" && wishes.tools[0].strict)) expect_place(made.arguments);
  }
  if (wishes.schema && got.calls.empty()) {
    expect_place(got.answer);
  } else if (wishes.schema || required) {
    EXPECT_EQ(trimmed(got.answer), "");
  }
  if (wishes.budget) {
    EXPECT_LE(got.end.reasoning_tokens, *wishes.budget + 40);  // a tag, a character, the closing
  }
}

TEST(Guides, RandomWalksParseToWhatWasPromised) {
  int calls = 0;
  int values = 0;
  for (unsigned seed = 0; seed < 120; ++seed) {
    std::mt19937 random(seed);
    const auto coin = [&] { return random() % 2 == 0; };
    Wishes wishes{.thinking = random() % 4 != 0, .tools = two_tools(coin())};
    wishes.choice = {static_cast<Mode>(std::array{0, 0, 1, 2}[random() % 4]), {}, coin()};
    if (coin()) wishes.budget = random() % 12;
    if (random() % 3 == 0) wishes.schema = kPlaceSchema;
    if (coin() || !(wishes.choice.single || wishes.tools[0].strict)) wishes.choice.names = {"go"};
    Reply reply(coin() ? tags_model() : json_model(), request_for(wishes));
    ASSERT_NO_FATAL_FAILURE(wander(reply, random));
    SCOPED_TRACE(fmt::format("seed {}: {}", seed, reply.text()));
    const Parsed got = reply.parse();
    expect_kept(wishes, got);
    calls += got.end.calls;
    values += wishes.schema && got.calls.empty() ? 1 : 0;
  }
  EXPECT_GT(calls, 30);
  EXPECT_GT(values, 5);
}

}  // namespace
}  // namespace lockstep::testing
