#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <random>

#include "chat/parsed_reply.h"

namespace lockstep {
namespace {

using Json = nlohmann::ordered_json;
using Strings = std::vector<std::string>;

class ToolProperties : public testing::Test {
 protected:
  std::string join(const Strings& parts, size_t most) {
    std::string text;
    for (size_t count = random_() % (most + 1); count > 0; --count) {
      text += parts[random_() % parts.size()];
    }
    return text;
  }

  Json value(const Strings& parts, int depth) {
    const Json scalars = {nullptr, true, -7, 0.25, 1e30, join(parts, 4)};
    if (depth == 0 || random_() % 2 == 0) return scalars[random_() % scalars.size()];
    if (random_() % 2 == 0) return Json::array({value(parts, depth - 1), value(parts, depth - 1)});
    return Json::object({{join(parts, 2), value(parts, depth - 1)}});
  }

  // Writes random calls in either form, whose strings are made of `parts`, and reads them back.
  void round_trip(const Strings& parts, bool exact) {
    Reading read;
    read.rules.exact = exact;
    for (int trial = 0; trial < 1500; ++trial) {
      std::string text;
      std::vector<Json> written(1 + random_() % 3);
      for (Json& arguments : written) {
        arguments = {{"a", join(parts, 8)},
                     {"list", Json::array({value(parts, 3), value(parts, 3)})},
                     {"b", join(parts, 8)}};
        const Json call = {{"name", "f"}, {"arguments", arguments}};
        text += trial % 2 == 0
                    ? "<tool_call>\n" + call.dump(-1, ' ', trial % 4 == 0) + "\n</tool_call>"
                    : tagged_call({{"a", arguments["a"]},
                                   {"list", arguments["list"].dump()},
                                   {"b", arguments["b"]}});
        text += '\n';
      }
      const ParsedReply reply = read(text, 1 + random_() % 9);
      std::vector<Json> found;
      for (const auto& [name, arguments] : reply.calls) found.push_back(Json::parse(arguments));
      ASSERT_EQ(found, written) << text;
      ASSERT_EQ(reply.answer, "");
    }
  }

  // clang-format off
  const Strings markup_ = {
      "<tool_call>", "\n<tool_call>\n", "</tool_call>", "<function=f>", "</function>",
      "\n<tool_call>\n<function=f>\n", "<parameter=a>", "<parameter=n>\n", "<parameter=list>\n",
      "</parameter>", "\n</parameter>\n", "</think>", "\n", "\n", "\r\n", " ", "`", "```", "<", "é",
      "\\", "\"", "'", "{", "}", "[", "]", ",", ":", "1", "x", "\x01", "[" + repeated("12,", 50),
      repeated("é", 70), "\n<tool_call>{\"name\":\"f\",\"arguments\":{", "\"a\":\"",
      "\"n\":\"", "\"list\":", "\\ud83d", "So. <tool_call>\n"};
  // clang-format on
  std::mt19937 random_{1};
};

TEST_F(ToolProperties, FreeCallsRoundTripWithTagsInTheirLines) {
  round_trip(
      {"x", "é😀", " ", "\n", "\r", "\"", "\\", "```", "5", "'</parameter>'", "'</tool_call>'",
       "'<parameter=b>'", "'</function>'", "</think>", "\n" + tagged_call({{"b", "x"}}) + "\n"},
      false);
}

TEST_F(ToolProperties, GuidedCallsRoundTripWhateverTheyHold) {
  Strings parts = markup_;
  std::erase_if(parts, [](const std::string& part) { return part.find("</par") != part.npos; });
  parts.emplace_back(" </parameter>");
  round_trip(parts, true);
}

TEST_F(ToolProperties, AnyOutputHasOneSoundReading) {
  int whole_calls = 0;
  Reading read;
  for (int trial = 0; trial < 10000; ++trial) {
    read.reasoning = trial % 3 == 0 ? Reasoning::kOpen : Reasoning::kNone;
    read.ending = trial % 4 == 0 ? Ending::kCut : Ending::kStop;
    read.rules.single = trial % 5 == 0;
    read.rules.exact = trial % 7 == 0;
    const std::string text = join(markup_, 20);
    const ParsedReply reply = read(text);
    ASSERT_EQ(read(text, 2 + random_() % 20), reply) << text;
    ASSERT_EQ(read(text, text.size()), reply) << text;
    ASSERT_LE(reply.calls.size(), read.rules.single ? 1 : text.size()) << text;
    for (size_t i = 0; i + (reply.cut ? 1 : 0) < reply.calls.size(); ++i, ++whole_calls) {
      ASSERT_TRUE(Json::parse(reply.calls[i].second, nullptr, false).is_object()) << text;
    }
    if (reply.calls.empty()) {
      ASSERT_EQ(reply, (Reading{.rules = {}, .reasoning = read.reasoning})(text));
    }
  }
  EXPECT_GT(whole_calls, 500);
}

TEST_F(ToolProperties, NoTextIsLost) {
  // A repeated parameter is dropped, so each has its own name.
  const Strings parts = {"\n<tool_call>\n<function=f>\n",
                         "<tool_call>",
                         "So @. <tool_call>\n",
                         "</tool_call>",
                         "</function>",
                         "<parameter=?>",
                         "\n<parameter=?>\n",
                         "</parameter>",
                         "\n</parameter>\n",
                         "</think>",
                         "\n",
                         "@",
                         "@",
                         "`",
                         "["};
  Reading read = {.rules = rules_for("")};
  for (int trial = 0; trial < 20000; ++trial) {
    read.reasoning = trial % 3 == 0 ? Reasoning::kOpen : Reasoning::kNone;
    read.ending = trial % 2 == 0 ? Ending::kCut : Ending::kStop;
    std::string text = join(parts, 16);
    for (char key = 'a'; char& byte : text) {
      if (byte == '?') byte = key++;
    }
    const ParsedReply reply = read(text, 7);
    std::string all = reply.reasoning + reply.answer;
    for (const auto& [name, arguments] : reply.calls) all += arguments;
    ASSERT_EQ(std::ranges::count(all, '@'), std::ranges::count(text, '@')) << text;
  }
}

// A reader that went back over the text would take many minutes for each.
TEST_F(ToolProperties, LongHostileRepliesAreRead) {
  const std::string value = "<tool_call>\n<function=f>\n<parameter=";
  const std::vector<std::tuple<std::string, std::string, size_t>> cases = {
      {"", value + "a>\nx\n</function>\n</tool_call>\n", 30000},
      {"", "<tool_call>{\"a\":'\"\n", 0},
      {"", "<tool_call>{a:\"\\\"\n", 0},
      {"", "<tool_call>\n      ", 0},
      {value + "a>\n", "  x    \n</parameter>", 1},
      {value + "list>\n[", "[1, 2, 3, 4, 5], ", 1},
      {R"(<tool_call>{"name": "f", "arguments": {)", R"("n": "1234567", )", 0},
  };
  for (const auto& [head, part, calls] : cases) {
    const std::string text = head + repeated(part, 30000);
    EXPECT_EQ(Reading{.reasoning = Reasoning::kOpen}(text, 64).calls.size(), calls) << part;
  }
}

}  // namespace
}  // namespace lockstep
