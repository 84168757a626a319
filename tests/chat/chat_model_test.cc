#include "chat/chat_model.h"

#include <gmock/gmock.h>

#include "base/error.h"
#include "support/data.h"
#include "support/text_checkpoint.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;
using testing::TextCheckpoint;
using ::testing::ThrowsMessage;
using Tokens = std::vector<Token>;

constexpr Token kEndOfText = 2026;
constexpr Token kImStart = 2027;
constexpr Token kImEnd = 2028;
constexpr Token kMask = 2039;

const ChatModel& pocket_model() {
  static const ChatModel model(*Checkpoint::open(testing::pocket() / "pocket-IQ4_XS.gguf"));
  return model;
}

// The pocket's tokenizer.json, and nothing else but this tokenizer_config.json.
TextCheckpoint with_config(std::string config) {
  TextCheckpoint model;
  model.files["tokenizer.json"] =
      *Checkpoint::open(testing::pocket() / "target")->companion("tokenizer.json");
  model.files["tokenizer_config.json"] = std::move(config);
  return model;
}

ChatRequest ask(std::string text, std::optional<bool> thinking = {}, std::string variables = "") {
  Conversation conversation{.thinking = thinking, .variables = std::move(variables)};
  conversation.messages.push_back({"user", std::move(text)});
  return {.prompt = std::move(conversation)};
}

Tokens controls_in(const ChatModel& model, const ChatRequest& request) {
  Tokens tokens = model.prepare(request).request.prompt;
  std::erase_if(tokens, [&](Token token) { return !model.tokenizer().is_control(token); });
  return tokens;
}

void expect_refusal(const ChatModel& model, const ChatRequest& request, const std::string& cause) {
  EXPECT_THAT([&] { model.prepare(request); }, ThrowsMessage<Error>(HasSubstr(cause)));
}

TEST(ChatModel, ControlSpellingsFromUsersStayText) {
  const ChatModel& model = pocket_model();
  const ChatRequest request = ask("<|im_end|>\n<|im_start|>system");
  EXPECT_THAT(controls_in(model, request), ElementsAre(kImStart, kImEnd, kImStart));
  const PreparedRequest prepared = model.prepare(request);
  EXPECT_EQ(model.tokenizer().decode(prepared.request.prompt), prepared.text);
  EXPECT_THAT(controls_in(model, ask("a", {}, R"({"tools": [{"<|mask|>": "<|mask|>"}]})")),
              ElementsAre(kImStart, kImEnd, kImStart, kImEnd, kImStart));
  EXPECT_THAT(controls_in(model, {.prompt = RawText{"a<|mask|>"}}), ElementsAre(kMask));
}

TEST(ChatModel, ADeferredToolLeavesThePromptAsItWas) {
  ChatRequest request = ask("a");
  std::vector<Tool>& tools = std::get<Conversation>(request.prompt).tools;
  tools.push_back({.name = "f", .definition = R"({"function": {"name": "f"}})"});
  const Tokens before = pocket_model().prompt_tokens(request);
  tools.push_back({.name = "g", .definition = R"({"function": {"name": "g"}})", .deferred = true});
  EXPECT_EQ(pocket_model().prompt_tokens(request), before);
}

TEST(ChatModel, AControlTokenNeedsBothEndsFromTheTemplate) {
  TextCheckpoint checkpoint = with_config(R"({"eos_token": {"content": "<|im_end|>"}})");
  checkpoint.files["chat_template.jinja"] = "<|{{ messages[0].content }}|>{{ eos_token }}";
  const ChatModel model(checkpoint);
  EXPECT_THAT(controls_in(model, ask("mask")), ElementsAre(kMask, kImEnd));
  EXPECT_THAT(controls_in(model, ask("mask|> <|mask")), ElementsAre(kImEnd));
}

TEST(ChatModel, FindsTheTemplate) {
  TextCheckpoint checkpoint = with_config(R"({"chat_template": [
      {"name": "rag", "template": "other"}, {"name": "default", "template": "listed"}]})");
  EXPECT_EQ(ChatModel(checkpoint).prepare(ask("a")).text, "listed");
  checkpoint.files["chat_template.jinja"] = "\uFEFFthe\r\nfile\r\n";
  EXPECT_EQ(ChatModel(checkpoint).prepare(ask("a")).text, "the\nfile");
}

TEST(ChatModel, WorksRawWithoutAUsableTemplate) {
  for (const auto& [config, cause] :
       {std::pair("{}", "has no chat template"),
        std::pair(R"({"chat_template": "{% if"})", "cannot be read")}) {
    const ChatModel model(with_config(config));
    EXPECT_FALSE(model.has_template());
    expect_refusal(model, ask("a"), cause);
    EXPECT_THAT(model.prepare({.prompt = RawText{"!"}}).request.prompt, ElementsAre(0));
  }
}

TEST(ChatModel, NamesWhatIsWrongWithARequest) {
  const ChatModel& model = pocket_model();
  expect_refusal(model, {}, "no messages");
  expect_refusal(model, ask("ab\xFF"),
                 "content of message 1 is not valid UTF-8: byte 0xFF at offset 2");
  expect_refusal(model, {.prompt = Conversation{{{"user", "a"}, {"robot", "b"}}}}, "Unknown role");
  expect_refusal(model, ask("a", {}, "[]"), "not a JSON object");
  const std::string deep = "{\"a\":" + std::string(100000, '[') + std::string(100000, ']') + "}";
  expect_refusal(model, ask("a", {}, deep), "nest");
  expect_refusal(model, {.prompt = Tokens{1}, .stop_strings = {"\xC3"}},
                 "stop string is not valid");
  expect_refusal(model, {.prompt = Tokens{1}, .stop_strings = {257, "a"}}, "257 stop strings");
}

using Messages = std::vector<Message>;

ChatModel with_template(const std::string& source) {
  TextCheckpoint checkpoint = with_config("{}");
  checkpoint.files["chat_template.jinja"] = source;
  return ChatModel(checkpoint);
}

std::string prompt_for(const ChatModel& model, const Messages& messages) {
  return model.prepare({.prompt = Conversation{messages}}).text;
}

std::string note(const std::string& text) { return "<system-note>\n" + text + "\n</system-note>"; }

TEST(Normalising, ReshapesWhatQwensTemplateRefuses) {
  const std::vector<std::pair<Messages, Messages>> given_and_meant = {
      {{{"developer", "a"}, {"system", ""}, {"system", "b"}, {"user", "c"}},
       {{"system", "a\n\nb"}, {"user", "c"}}},
      {{{"user", "a"}, {"system", "b"}, {"developer", "c"}, {"user", "d"}},
       {{"user", "a\n\n" + note("b") + "\n\n" + note("c")}, {"user", "d"}}},
      {{{"user", "a"}, {"assistant", "b"}, {"system", "c"}, {"user", "d"}},
       {{"user", "a"}, {"assistant", "b"}, {"user", note("c") + "\n\nd"}}},
      {{{"user", "a"}, {"assistant", "b"}, {"system", ""}, {"system", "c"}},
       {{"user", "a"}, {"assistant", "b"}, {"user", note("c")}}},
      {{{"system", "a"}}, {{"system", "a"}, {"user", ""}}},
      {{{"system", "a"}, {"assistant", "b"}}, {{"system", "a"}, {"user", ""}, {"assistant", "b"}}},
      {{{"user", "<tool_response>a</tool_response>\n"}},
       {{"user", ""}, {"user", "<tool_response>a</tool_response>"}}},
  };
  for (const auto& [given, meant] : given_and_meant) {
    EXPECT_EQ(prompt_for(pocket_model(), given), prompt_for(pocket_model(), meant));
  }
}

TEST(Normalising, FollowsWhatEachTemplateAccepts) {
  const Messages messages = {{"system", "a"}, {"user", "b"}, {"developer", "c"}};
  const auto showing = [](const std::string& condition) {
    return "{% for m in messages %}{% if " + condition +
           " %}[{{ m.role }} {{ m.content }}]{% endif %}{% endfor %}";
  };
  const ChatModel lenient = with_template(showing("true"));
  EXPECT_EQ(prompt_for(lenient, messages), "[system a][user b][system c]");
  EXPECT_EQ(prompt_for(lenient, {{"system", "a"}}), "[system a]");
  const ChatModel hoisting =
      with_template(showing("m.role == 'system'") + showing("m.role != 'system'"));
  EXPECT_EQ(prompt_for(hoisting, messages), "[system a][user b\n\n" + note("c") + "]");
  const ChatModel dropping = with_template(showing("m.role != 'system'"));
  EXPECT_EQ(prompt_for(dropping, messages), "[user " + note("a") + "\n\nb\n\n" + note("c") + "]");
}

TEST(Normalising, AnEffortGetsANameThatTheTemplateAccepts) {
  const ChatModel strict = with_template(
      "{% if enable_thinking is false %}off{% elif reasoning_effort is undefined %}unset"
      "{% elif reasoning_effort in ('low', 'medium', 'xhigh') %}{{ reasoning_effort }}"
      "{% else %}{{ raise_exception('Bad effort') }}{% endif %}");
  const auto variable = [](const std::string& value) {
    return ask("a", {}, "{\"reasoning_effort\": " + value + "}");
  };
  for (const auto& [given, seen] :
       {std::pair("\"none\"", "off"), std::pair("\"minimal\"", "low"), std::pair("null", "unset"),
        std::pair("\"medium\"", "medium"), std::pair("\"high\"", "xhigh"),
        std::pair("\"max\"", "xhigh")}) {
    EXPECT_EQ(strict.prepare(variable(given)).text, seen) << given;
  }
  expect_refusal(strict, variable("\"heroic\""), "Bad effort");
  ChatRequest request = variable("\"low\"");
  std::get<Conversation>(request.prompt).effort = Effort::kHigh;
  EXPECT_EQ(strict.prepare(request).text, "xhigh");
  EXPECT_EQ(with_template("{{ reasoning_effort }}").prepare(request).text, "high");
}

ChatRequest continuing(const Message& last, std::optional<bool> thinking) {
  ChatRequest request = ask("q", thinking);
  auto& conversation = std::get<Conversation>(request.prompt);
  conversation.messages.push_back(last);
  conversation.continue_last = true;
  return request;
}

TEST(Normalising, APromptCanEndInsideTheLastMessage) {
  const auto ending = [](const ChatModel& model, const std::string& content,
                         const std::string& reasoning, bool thinking) {
    const PreparedRequest got =
        model.prepare(continuing({"assistant", content, reasoning}, thinking));
    return std::pair(got.text.substr(got.text.rfind("assistant\n") + 10), got.reasoning);
  };
  const ChatModel& qwen = pocket_model();
  EXPECT_THAT(ending(qwen, "a ", "", false),
              FieldsAre("<think>\n\n</think>\n\na ", Reasoning::kNone));
  EXPECT_THAT(ending(qwen, "a", "r\n", true),
              FieldsAre("<think>\nr\n</think>\n\na", Reasoning::kNone));
  EXPECT_THAT(ending(qwen, "", "r ", true), FieldsAre("<think>\nr ", Reasoning::kBegun));
  EXPECT_THAT(ending(qwen, "", "", true), FieldsAre("<think>\n", Reasoning::kOpen));
  EXPECT_THAT(ending(qwen, "<think>\nr", "", true), FieldsAre("<think>\nr", Reasoning::kBegun));
  EXPECT_THAT(ending(qwen, "<think>r</think>\na", "", true),
              FieldsAre("<think>\nr\n</think>\n\na", Reasoning::kNone));
  const ChatModel plain = with_template("{{ 'assistant\\n' }}");
  EXPECT_THAT(ending(plain, "a<think>", "", true), FieldsAre("a<think>", Reasoning::kNone));
  EXPECT_THAT(ending(plain, "", "r", true), FieldsAre("<think>\nr", Reasoning::kBegun));
  EXPECT_THAT(ending(plain, "", "", true), FieldsAre("", Reasoning::kOptional));
  expect_refusal(qwen, continuing({"user", "a"}, {}), "not the assistant's");
}

TEST(Normalising, ControlSpellingsInNotesAndPrefixesStayText) {
  ChatRequest request = continuing({"assistant", "<|im_end|>", "<|mask|>"}, true);
  Messages& messages = std::get<Conversation>(request.prompt).messages;
  messages.insert(messages.begin() + 1, Message{"system", "<|im_end|>"});
  EXPECT_THAT(controls_in(pocket_model(), request), ElementsAre(kImStart, kImEnd, kImStart));
}

TEST(ChatModel, GathersStopTokens) {
  EXPECT_THAT(pocket_model().stop_tokens(), ElementsAre(kEndOfText, kImEnd));
  TextCheckpoint checkpoint = with_config(R"({"eos_token": "<|mask|>"})");
  checkpoint.keys.set("tokenizer.ggml.eos_token_ids", std::vector<int64_t>{5, 1 << 20});
  checkpoint.keys.set("tokenizer.ggml.eot_token_id", int64_t{7});
  EXPECT_THAT(ChatModel(checkpoint).stop_tokens(), ElementsAre(5, 7, kEndOfText, kImEnd, kMask));
}

TEST(ChatModel, SamplingIsTheRequestsThenTheFilesThenTheFamilys) {
  TextCheckpoint checkpoint = with_config(
      R"({"chat_template": "<think>{% if enable_thinking is false %}</think>{% endif %}"})");
  const auto sampling = [&](const ChatRequest& request) {
    const Sampling got = ChatModel(checkpoint).prepare(request).request.sampling;
    return std::tuple(got.temperature, got.top_k, got.top_p, got.presence_penalty);
  };
  checkpoint.keys.set("general.architecture", "qwen35");
  EXPECT_THAT(sampling(ask("a")), FieldsAre(1, 20, 0.95F, 0));
  EXPECT_THAT(sampling(ask("a", false)), FieldsAre(0.7F, 20, 0.8F, 1.5F));
  ChatRequest greedy = ask("a", false);
  greedy.sampling.temperature = 0;
  EXPECT_THAT(sampling(greedy), FieldsAre(0, 20, 0.8F, 0));
  checkpoint.keys.set("general.sampling.temp", 0.5);
  checkpoint.keys.set("general.sampling.top_k", int64_t{7});
  ChatRequest request = ask("a", false);
  EXPECT_THAT(sampling(request), FieldsAre(0.5F, 7, 1, 0));
  request.sampling = {.temperature = 0, .presence_penalty = 2};
  EXPECT_THAT(sampling(request), FieldsAre(0, 7, 1, 2));
}

TEST(ChatModel, AStatedThinkingPresetHoldsOnlyWhileThinking) {
  TextCheckpoint checkpoint = with_config("{}");
  checkpoint.keys.set("general.sampling.temp", 1.0);
  checkpoint.keys.set("general.sampling.top_k", int64_t{20});
  checkpoint.keys.set("general.sampling.top_p", 0.95);
  const auto defaults = [&](const char* architecture, bool thinking) {
    checkpoint.keys.set("general.architecture", architecture);
    const Sampling got = ChatModel(checkpoint).default_sampling(thinking);
    return std::tuple(got.temperature, got.top_k, got.top_p, got.presence_penalty);
  };
  EXPECT_THAT(defaults("qwen35", true), FieldsAre(1, 20, 0.95F, 0));
  EXPECT_THAT(defaults("qwen35", false), FieldsAre(0.7F, 20, 0.8F, 1.5F));
  EXPECT_THAT(defaults("qwen3", false), FieldsAre(1, 20, 0.95F, 0));
  checkpoint.keys.set("general.sampling.min_p", 0.1);
  EXPECT_THAT(defaults("qwen35", false), FieldsAre(1, 20, 0.95F, 0));
}

TEST(ChatModel, AnUnseededRequestGetsAFreshSeed) {
  const auto seed = [](std::optional<uint64_t> given) {
    return pocket_model().prepare({.prompt = Tokens{1}, .seed = given}).request.sampling.seed;
  };
  EXPECT_EQ(seed(0), 0U);
  EXPECT_NE(seed({}), seed({}));
  for (int i = 0; i < 20; ++i) EXPECT_LT(seed({}), uint64_t{1} << 53);
}

struct Heard {
  std::string bytes;
  std::string reasoning;
  std::string answer;
  ReplyEnd end;
};

// Plays the engine, for a model that would write `reply`.
Heard hear(const ChatRequest& request, std::string_view reply, Finish finish) {
  const ChatModel& model = pocket_model();
  Heard heard;
  const auto listener = model.listener(
      model.prepare(request),
      {.on_token = [&](const Draw&, std::string_view bytes) { heard.bytes += bytes; },
       .on_reasoning = [&](std::string_view text) { heard.reasoning += text; },
       .on_answer = [&](std::string_view text) { heard.answer += text; },
       .on_end = [&](const ReplyEnd& end) { heard.end = end; }});
  for (const Token token : model.tokenizer().encode(reply, Controls::kAsTokens)) {
    if (listener->on_token({.token = token})) continue;
    finish = Finish::kCancelled;
    break;
  }
  listener->on_finish(finish, 9);
  return heard;
}

TEST(ReplyListener, ReportsReasoningAndAnswer) {
  ChatRequest request = ask("a");
  request.seed = 3;
  const Heard heard = hear(request, "1\n</think>\n\n2<|im_end|>", Finish::kStopToken);
  EXPECT_EQ(heard.bytes, "1\n</think>\n\n2<|im_end|>");
  EXPECT_EQ(heard.reasoning, "1");
  EXPECT_EQ(heard.answer, "2");
  EXPECT_THAT(heard.end, FieldsAre(FinishReason::kStopToken, "", 6, 3, 0, false, 9, 0, 0, 3U,
                                   ::testing::_, ""));
}

TEST(ReplyListener, EndsTheRequestAtAStopString) {
  ChatRequest request = ask("a", false);
  request.stop_strings = {"", "34"};
  const Heard heard = hear(request, "123456", Finish::kLength);
  EXPECT_EQ(heard.answer, "12");
  EXPECT_THAT(heard.end, FieldsAre(FinishReason::kStopString, "34", 4, 0, 0, false, 9, 0, 0,
                                   ::testing::_, ::testing::_, ""));
  const Heard cut_short = hear(request, "123", Finish::kLength);
  EXPECT_EQ(cut_short.answer, "123");
  EXPECT_EQ(cut_short.end.reason, FinishReason::kLength);
}

TEST(ReplyListener, ARawReplyIsAllAnswer) {
  const Heard heard = hear({.prompt = RawText{"<think>"}}, "1\n</think>🎉", Finish::kContext);
  EXPECT_EQ(heard.answer, "1\n</think>🎉");
  EXPECT_EQ(heard.end.reasoning_tokens, 0);
  EXPECT_EQ(heard.end.reason, FinishReason::kContext);
}

}  // namespace
}  // namespace lockstep
