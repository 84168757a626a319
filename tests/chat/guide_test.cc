#include "chat/guide/answer_matcher.h"
#include "chat/guide/grammar_cache.h"
#include "chat/guide_reply.h"
#include "chat/reply_parser.h"

namespace lockstep::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using Mode = ToolChoice::Mode;

TEST(Guides, ARequestThatDemandsNothingGetsNone) {
  for (const Wishes& wishes :
       {Wishes{},
        {.thinking = false, .budget = 0},
        {.choice = {.mode = Mode::kNone, .single = true}},
        {.tools = two_tools(false), .choice = {.names = {"gossip", "go"}}}}) {
    EXPECT_FALSE(tags_model().prepare(request_for(wishes)).request.new_guide);
  }
}

TEST(Guides, NameWhatIsWrongWithARequest) {
  const auto named = [](const std::string& name) { return Wishes{.tools = {tool(name, "{}")}}; };
  const std::vector<std::pair<Wishes, std::string>> cases = {
      {{.tools = two_tools(false), .choice = {.names = {"stay"}}}, "'stay' is not among"},
      {{.choice = {Mode::kRequired}}, "has no tools"},
      {{.tools = {tool("a", "{}"), tool("a", "{}")}}, "two tools are named 'a'"},
      {named(""), "tool 1 must have 1 to 256 bytes"},
      {named("a>b"), "cannot spell"},
      {named("a\nb"), "cannot spell"},
      {{.budget = -1}, "negative"}};
  for (const auto& [wishes, cause] : cases) {
    const ChatRequest request = request_for(wishes);
    EXPECT_THAT([&] { tags_model().prepare(request); }, ThrowsMessage<Error>(HasSubstr(cause)));
  }
  for (const Wishes& wishes : {Wishes{.schema = "{"},
                               {.schema = "false", .tools = two_tools(true)},
                               {.schema = kPlaceSchema, .start = "Sure: "}}) {
    EXPECT_THROW(tags_model().prepare(request_for(wishes)), BadSchema) << *wishes.schema;
    EXPECT_NO_THROW(tags_model().prompt_tokens(request_for(wishes)));
  }
}

TEST(Budget, ClosesTheReasoningAndAsksForAnAnswer) {
  for (const int budget : {0, 3}) {
    Reply reply({.budget = budget});
    for (int i = 0; i < budget; ++i) {
      EXPECT_TRUE(reply.free());
      reply.write("a");
    }
    reply.write_forced();
    EXPECT_THAT(reply.text(), ::testing::EndsWith("now.\n</think>\n\n"));
    for (const char* text :
         {"<|im_end|>", " \n<|im_end|>", "<think>", "a\n<think>", "a\n</think>"}) {
      EXPECT_FALSE(reply.could(text)) << text;
    }
    EXPECT_TRUE(reply.could("Use `<think>`<|im_end|>"));
    reply.write("42");
    EXPECT_EQ(reply.parse().answer, "42");
  }
}

TEST(Budget, WaitsForAWholeCharacter) {
  Reply reply({.budget = 1});
  const Tokens bytes = reply.spell("🎉");
  reply.write({bytes[0]});
  EXPECT_FALSE(reply.could(reply.spell("a")));
  EXPECT_FALSE(reply.could(reply.spell("\x80")));  // after F0, an overlong form
  reply.write({bytes[1], bytes[2], bytes[3]});
  reply.write_forced();
  EXPECT_THAT(reply.parse().reasoning, ::testing::StartsWith("🎉\n\nMy"));
}

TEST(Budget, LeavesAReplyWithinItAlone) {
  Reply reply({.budget = 9});
  for (const Token token : reply.spell("a</think>\n<think>and on")) {
    EXPECT_TRUE(reply.free());
    reply.write({token});
  }
}

TEST(Schema, StartsWhereThinkingEnds) {
  Reply reply({.schema = kPlaceSchema});
  EXPECT_FALSE(reply.could("{}<|im_end|>"));
  EXPECT_FALSE(reply.could("</think>\n\nNo"));
  EXPECT_FALSE(reply.could("</think>" + std::string(9, '\n')));
  reply.write(reply.spell("</think"));
  EXPECT_FALSE(reply.could(reply.encode(">\n\nNo")));
  reply.write(">\n\n{");
  reply.write(R"("city": "Oslo", "days": 2})");
  EXPECT_EQ(reply.options(), tags_model().stop_tokens());
}

TEST(Schema, TakesNoControlTokenForText) {
  Reply reply(tags_model(), {.prompt = RawText{"<think>"}, .schema = R"({"type": "string"})"});
  reply.write("\"");
  EXPECT_TRUE(reply.could(reply.spell("<|im_start|>")));
  EXPECT_FALSE(reply.could(reply.encode("<|im_start|>")));
  EXPECT_TRUE(reply.could("</think>\"<|im_end|>"));
}

TEST(Schema, GoesOnFromTheGivenStart) {
  Reply reply({.schema = kPlaceSchema, .tools = two_tools(false), .start = R"({"city": "K)"});
  EXPECT_FALSE(reply.could("{"));
  EXPECT_TRUE(reply.could(R"(öln", "days": 2}<|im_end|>)"));
}

TEST(Schema, AReplyThatCannotEndGoesOnWithWhitespace) {
  ChatRequest request = request_for({.thinking = false, .schema = R"({"const": true})"});
  request.ignore_eos = true;
  Reply reply(tags_model(), request);
  reply.write("true" + std::string(40, '\n'));
  for (const Token token : reply.options()) {
    EXPECT_EQ(trimmed(tags_model().tokenizer().bytes(token)), "");
  }
}

TEST(ToolChoice, NoneForbidsOnlyWhatWouldBeACall) {
  Reply reply({.tools = two_tools(true), .choice = {Mode::kNone}});
  EXPECT_TRUE(reply.free());
  reply.write("</think>");
  EXPECT_FALSE(reply.could("<tool_call>"));
  EXPECT_FALSE(reply.could("a\n<tool_call>"));
  EXPECT_FALSE(reply.could("I will.<tool_call>"));
  EXPECT_TRUE(reply.could("Write <tool_call>, as in\n```\n<tool_call>"));
}

TEST(ToolChoice, ANamedToolIsCalledByItsSchema) {
  Reply reply({.thinking = false,
               .tools = two_tools(false),
               .choice = {Mode::kRequired, {"go"}, /*single=*/true}});
  for (const std::string& text : {call("gossip"), call("go", "Rome"), "So " + call("go")}) {
    EXPECT_FALSE(reply.could(text)) << text;
  }
  reply.write(call("go"));
  EXPECT_EQ(reply.options(), tags_model().stop_tokens());
}

TEST(ToolChoice, AnEmptyValueNeedsNoLineOfItsOwn) {
  const auto reply_for = [](const std::string& rule) {
    const std::string schema = R"({"properties": {"a": {"type": "string")" + rule + R"(},
        "b": {"type": ["string", "null"]}}, "required": ["a", "b"]})";
    return Reply({.thinking = false, .tools = {tool("f", schema)}, .choice = {Mode::kRequired}});
  };
  const std::string start = "<tool_call>\n<function=f>\n<parameter=a>\n";
  for (const char* line : {"", "\n"}) {
    const std::string text = start + line +
                             "</parameter>\n<parameter=b>\nNone\n</parameter>\n"
                             "</function>\n</tool_call><|im_end|>";
    Reply reply = reply_for("");
    ASSERT_TRUE(reply.could(text));
    reply.write(text.substr(0, text.find("<|im_end|>")));
    EXPECT_EQ(reply.parse().calls.at(0).arguments, R"({"a":"","b":null})");
  }
  Reply bounded = reply_for(R"(, "minLength": 1, "maxLength": 3)");
  EXPECT_TRUE(bounded.could(start + "</p\n</parameter>"));
  EXPECT_FALSE(bounded.could(start + "</pa"));
}

TEST(ToolChoice, OnlyAStrictToolIsHeldToItsSchemaInAutoMode) {
  Reply reply({.thinking = false, .tools = two_tools(true)});
  EXPECT_TRUE(reply.could("No need.<|im_end|>"));
  reply.write("I will.\n\n");
  EXPECT_FALSE(reply.could(call("go", "Rome")));
  EXPECT_FALSE(reply.could(call("stay")));
  EXPECT_TRUE(reply.could(call("gossip", "Rome") + "\n" + call("go") + "<|im_end|>"));
}

TEST(ToolChoice, ACallAfterASentenceIsHeldFromItsLineBreak) {
  Reply reply({.thinking = false, .tools = two_tools(true)});
  EXPECT_TRUE(reply.could("The tag: <tool_call>, no more.<|im_end|>"));
  EXPECT_FALSE(reply.could("I will. " + call("go", "Rome")));
  reply.write("I will. <tool_call>");
  EXPECT_EQ(reply.options(), reply.allowed());
  reply.write(call("go").substr(kCallTag.size()));
  EXPECT_EQ(reply.parse().answer, "I will.");
  expect_place(reply.parse().calls.at(0).arguments);
}

TEST(ToolChoice, FreeStretchesNeedNoMask) {
  const ChatModel model(*Checkpoint::open(pocket() / "target"));  // which has no straddlers
  Reply reply(model, request_for({.tools = two_tools(true), .choice = {.single = true}}));
  for (const Token token : reply.encode("Hm.\n</think>\n\nI will.\n\n<tool_call>")) {
    EXPECT_TRUE(reply.free()) << reply.text();
    reply.write({token});
  }
  EXPECT_FALSE(reply.free());
}

TEST(ToolChoice, ACallInOpenReasoningCannotEndTheTurn) {
  Reply reply({.tools = two_tools(true)});
  EXPECT_TRUE(reply.could("Hm.<|im_end|>"));
  reply.write(call("go", "Rome"));
  EXPECT_FALSE(reply.allows(kEnd));
  EXPECT_TRUE(reply.could("</think>No.<|im_end|>"));
}

TEST(ToolChoice, NoSchemaOfAToolFailsARequest) {
  for (const char* schema :
       {"false", R"({"$ref": "#"})", R"({"properties": {"city": false}, "required": ["city"]})",
        R"({"properties": {"city": {"$ref": "#"}}, "required": ["city"], "type": "object"})",
        R"({"properties": {"city": {"pattern": "(a)\\1"}}})"}) {
    Reply reply(
        {.thinking = false, .tools = {tool("go", schema, true)}, .choice = {Mode::kRequired}});
    EXPECT_TRUE(reply.could(call("go") + "<|im_end|>")) << schema;
  }
}

TEST(ToolChoice, StrictToolsAreFollowedWhenNotAllCanBe) {
  Wishes wishes{.thinking = false, .choice = {Mode::kRequired}};
  const auto padded = [](size_t bytes) { return kPlaceSchema + std::string(bytes, ' '); };
  for (int i = 100; i < 300; ++i) wishes.tools.push_back(tool(fmt::format("t{}", i), padded(6000)));
  wishes.tools.push_back(tool("u", padded(7000), true));
  Reply reply(wishes);
  EXPECT_FALSE(reply.could(call("u", "Rome")));
  EXPECT_FALSE(reply.could(call("t100", "Rome")));
  EXPECT_TRUE(reply.could(call("t299", "Rome")));
}

TEST(ToolChoice, CostlySchemasAreFollowedOnlySoFar) {
  const std::string costly = R"({"properties": {"city": {"const": "Oslo"},
      "a": {"pattern": "^(a|b)*a(a|b){30}$"}, "b": {"pattern": "^(a|b)*a(a|b){31}$"}}})";
  Wishes wishes{.thinking = false, .choice = {Mode::kRequired}};
  for (int i = 100; i < 300; ++i) wishes.tools.push_back(tool(fmt::format("t{}", i), costly));
  Reply reply(wishes);
  EXPECT_FALSE(reply.could(call("t100", "Rome")));
  EXPECT_TRUE(reply.could(call("t299", "Rome")));
}

TEST(GrammarCache, KeepsTheLatestWithinItsBound) {
  GrammarCache cache(250000);
  std::string compiled;
  for (const char key : std::string_view("abacabXb")) {
    cache.get(std::string(key == 'X' ? 300000 : 100000, key), [&] {
      compiled += key;
      grammar::Builder builder;
      return builder.finish(builder.literal("a"));
    });
  }
  EXPECT_EQ(compiled, "abcbX");
}

TEST(AnswerMatcher, GoesOnLooselyWhereATextHasTooManyReadings) {
  const auto grammar_of = [](bool loose) {
    grammar::Builder builder;
    grammar::Node run = builder.literal("a");
    if (loose) run = builder.choice({run, builder.literal("b")});
    for (int depth = loose ? 2 : 0; depth < 3; ++depth) run = builder.repeat(run, 1, 1000);
    const std::string entry(1, static_cast<char>(Entry::kCall));
    return builder.finish(builder.sequence({builder.literal(entry), run}));
  };
  const std::vector<std::string_view> pieces = {"a", "b", "c", "aaaa"};
  const grammar::TokenIndex index(pieces);
  // The mask after as many tokens as it takes to change it.
  const auto changed_mask = [&](const AnswerGrammars& grammars) {
    AnswerMatcher matcher(grammars, index);
    uint32_t mask = 0;
    AnswerMatcher::State state = matcher.enter(Entry::kCall, "").value();
    do {
      state = matcher.settle(matcher.after(state, 0).value());
      uint32_t allowed = 0;
      for (Token token = 0; token < 4; ++token) {
        if (matcher.after(state, token)) add_to_mask({&allowed, 1}, token);
      }
      matcher.write_mask(state, {&mask, 1});
      EXPECT_EQ(mask, allowed);
    } while (mask == 0b1001);
    EXPECT_TRUE(matcher.accepts(state));
    return mask;
  };
  EXPECT_EQ(changed_mask({grammar_of(false), grammar_of(true)}), 0b1011U);
  EXPECT_THROW(changed_mask({grammar_of(false)}), grammar::TooComplex);
}

}  // namespace
}  // namespace lockstep::testing
