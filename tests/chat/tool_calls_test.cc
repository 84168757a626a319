#include <gmock/gmock.h>

#include "chat/parsed_reply.h"

namespace lockstep {
namespace {

using testing::EndsWith;
using testing::HasSubstr;

class ToolCalls : public testing::Test {
 protected:
  const std::string call_ = tagged_call({{"a", "x"}, {"n", "1"}});
  const std::pair<std::string, std::string> parsed_ = {"f", R"({"a":"x","n":1})"};
};

std::string json_call(const std::string& arguments) {
  return "<tool_call>\n{\"name\": \"f\", \"arguments\": " + arguments + "}\n</tool_call>";
}

TEST_F(ToolCalls, ComeBetweenText) {
  const Reading read;
  EXPECT_EQ(read("Well.\n\n" + call_ + "\n" + tagged_call({}, "other") + "\n"),
            (ParsedReply{.answer = "Well.", .calls = {parsed_, {"other", "{}"}}}));
  EXPECT_EQ(read("One\n" + call_ + "\ntwo\n"),
            (ParsedReply{.answer = "One\ntwo\n", .calls = {parsed_}}));
  EXPECT_EQ(read(call_ + call_ + "\n\ntwo"),
            (ParsedReply{.answer = "two", .calls = {parsed_, parsed_}}));
}

TEST_F(ToolCalls, ValuesHoldAnyText) {
  for (const std::string& value : std::vector<std::string>{
           "", "\n", " \n\n x \t\n", "x\r", "a </parameter> b </tool_call>", "x</parameter>",
           "s = '</parameter></function></tool_call>'", "x</parameter>\n</function>\ny",
           "<p>\n</parameter>\n</p>", "x\n</function>\n</tool_call>\ny", "x\n<parameter=other>\ny",
           "```\n</think>", "Write:\n" + tagged_call({{"b", "1"}, {"n", "2"}}) + "\nand so on",
           call_}) {
    EXPECT_EQ(Reading()(tagged_call({{"a", value}}) + "\n" + call_),
              (ParsedReply{.calls = {{"f", "{\"a\":" + json_string(value) + "}"}, parsed_}}));
  }
}

TEST_F(ToolCalls, SlipsAreForgiven) {
  const std::string head = "<tool_call>\n<function=f>\n<parameter=a>\nx\n";
  const std::string body = head + "</parameter>\n<parameter=n>\n1";
  const std::string indented =
      "<tool_call>\n  <function=\"f\">\n  <parameter= a>\nx\n  </parameter>\n"
      "  <parameter=n>\n1\n  </parameter>\n  </function>\n</tool_call>";
  std::string crlf;
  for (const char byte : call_) crlf += byte == '\n' ? "\r\n" : std::string(1, byte);
  for (const std::string& text : std::vector<std::string>{
           body + "\n</parameter>\n</function>",
           body + "\n</parameter>\n</tool_call>",
           body + "\n</parameter>",
           body + "\n</function>\n</tool_call>",
           body + "\n</tool_call>",
           body + "</parameter></function></tool_call>",
           head + "<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>",
           head + "<parameter=n>\n1\n</function>\n</tool_call>",
           "<tool_call><function=f><parameter=a>x</parameter><parameter=n>1</function></tool_call>",
           "<tool_call>\n<function=f>\n<parameter=a>\nx</parameter><parameter=n>\n1\n</parameter>",
           "<function=f>\n<parameter=a>\nx\n</parameter>\n<parameter=n>\n1\n</parameter>",
           crlf,
           indented,
           tagged_call({{"a", "x"}, {"a", "again"}, {"n", "1"}}),
           json_call(R"({"a": "x", "n": 1})"),
           json_call("{'a': 'x', n: '1', 'a': [2],}"),
           json_call(R"("{\"a\": \"x\", \"n\": 1}")"),
           json_call(R"({"a": "x", "n": 1}})"),
           json_call(R"({"a": "x", "n": 1)"),
           R"(<tool_call>{"parameters": {"a": "x", "n": 1}, "name": "f"})",
       }) {
    EXPECT_EQ(Reading()(text), ParsedReply{.calls = {parsed_}}) << text;
    EXPECT_EQ(Reading()(text + ("\n" + call_)), (ParsedReply{.calls = {parsed_, parsed_}})) << text;
  }
  EXPECT_EQ(Reading()(body + "\n"), ParsedReply{.calls = {parsed_}});
  EXPECT_EQ(Reading()(body + "\n</parameter>\nDone."),
            (ParsedReply{.answer = "Done.", .calls = {parsed_}}));
  EXPECT_EQ(Reading()("<tool_call>\n<function=f>\n<parameter=a>\n</parameter>\n</function>").calls,
            (Calls{{"f", R"({"a":""})"}}));
  EXPECT_EQ(Reading()("<tool_call>\n{\"name\": \"f\"}").calls, (Calls{{"f", "{}"}}));
}

TEST_F(ToolCalls, QuotedAndBrokenMarkupIsText) {
  for (const std::string& text : std::vector<std::string>{
           "A call such as " + call_,
           "It reads: \"" + call_,
           "Say `so. " + call_,
           "```\nSo. " + call_,
           "> So. " + call_,
           "So:\n\n    So. " + call_,
           "1. " + call_,
           "The tag: <tool_call><function=f></function>",
           "The tag: <tool_call>\nIt opens a call.",
           "The tag: <function=f>\n</function>",
           "`" + call_ + "`",
           "Like `\n" + call_ + "\n`",
           "```xml\n\n" + call_ + "\n```\n",
           "~~~\n```\n\n" + call_,
           "````\n```\n\n" + call_,
           "```\n``` x\n\n" + call_,
           "So:\n\n    " + call_,
           "> " + call_,
           "<tool_call> is a tag.\n",
           "<tool_call>\n<function=f> comes next",
           "<function=undeclared>\n</function>",
           "<tool_call>\n</tool_call>",
           "a\n<tool_",
           json_call(R"({"a": "say "hi""})"),
           json_call("[1]"),
           R"(<tool_call>{"name": "f", "a": "x"}</tool_call>)",
           R"(<tool_call>{"name": "f", "arguments": {"a": "x)",
           "{\n\"in an answer\": " + json_string(call_) + "\n}",
       }) {
    EXPECT_EQ(Reading()(text), ParsedReply{.answer = text});
  }
}

TEST_F(ToolCalls, FollowQuotesThatHaveEnded) {
  for (const std::string text : {"```c\nx\n```", "~~~\n`\n~~~~ ", "a `b` ``c`d``", "```a```",
                                 "a stray `\n", "<tool_call> is a tag", "So: ```\nx\n```"}) {
    EXPECT_EQ(Reading()(text + ("\n" + call_)),
              (ParsedReply{.answer = std::string(trimmed(text)), .calls = {parsed_}}));
  }
}

TEST_F(ToolCalls, FollowASentenceOnItsLine) {
  for (const std::string text : {"I will look.", "So\nI read `a.c`: ", "好的。", "1. Look!  "}) {
    const std::string said(trimmed(text));
    EXPECT_EQ(Reading()(text + call_), (ParsedReply{.answer = said, .calls = {parsed_}}));
    EXPECT_EQ(Reading{.reasoning = Reasoning::kOpen}(text + call_),
              (ParsedReply{.reasoning = said, .calls = {parsed_}}));
  }
}

TEST_F(ToolCalls, InReasoningAreRealOnlyIfTheReplyStopsWithThem) {
  const Reading read = {.reasoning = Reasoning::kOpen};
  const std::string thought = "Hm.\n" + call_;
  EXPECT_EQ(read(thought + "\n" + call_ + "\n"),
            (ParsedReply{.reasoning = "Hm.", .calls = {parsed_, parsed_}}));
  EXPECT_EQ(read(thought + "\n</think>\n\nNo."),
            (ParsedReply{.reasoning = thought, .answer = "No."}));
  EXPECT_EQ(read(thought + "\nOr not."), ParsedReply{.reasoning = thought + "\nOr not."});
  EXPECT_EQ(read(thought + "\nYes.\n" + call_),
            (ParsedReply{.reasoning = thought + "\nYes.", .calls = {parsed_}}));
  EXPECT_EQ(read("```\n</think>" + call_), (ParsedReply{.reasoning = "```", .calls = {parsed_}}));
  EXPECT_EQ((Reading{.reasoning = Reasoning::kOpen, .ending = Ending::kCut})(thought),
            ParsedReply{.reasoning = thought});
  EXPECT_EQ(Reading{.reasoning = Reasoning::kOptional}(call_), ParsedReply{.calls = {parsed_}});
}

TEST_F(ToolCalls, AreNeverCompletedAfterACut) {
  const Reading read = {.ending = Ending::kCut};
  for (const auto& [text, name_end, end] :
       {std::tuple(call_, "=f>", "</function>"),
        std::tuple(json_call(R"({"a": "x", "n": 1})"), "\"f\"", "1}")}) {
    const auto after = [&text](std::string_view part) { return text.find(part) + part.size(); };
    for (size_t size = 0; size <= text.size(); ++size) {
      const std::string part = text.substr(0, size);
      const ParsedReply reply = read(part);
      if (size < after(name_end)) {
        EXPECT_EQ(reply, ParsedReply{.answer = part});
      } else if (size < after(end)) {
        ASSERT_TRUE(reply.cut && reply.calls.size() == 1 && reply.answer.empty()) << part;
        EXPECT_THAT(reply.calls[0].second, Not(EndsWith("}")));
      } else {
        EXPECT_EQ(reply, ParsedReply{.calls = {parsed_}}) << part;
      }
    }
  }
  const ParsedReply in_example = read("<tool_call>\n<function=f>\n<parameter=a>\n" + call_ + "\nz");
  EXPECT_TRUE(in_example.cut);
  EXPECT_THAT(in_example.calls.at(0).second, EndsWith("</tool_call>\\nz"));
}

TEST_F(ToolCalls, LongValuesStream) {
  const auto sent = [](const std::string& text) {
    ReplyParser parser(Reasoning::kNone, {}, Reading().rules);
    return ParsedReply().add(parser.push(text)).calls.at(0).second;
  };
  const std::string tagged = "<tool_call>\n<function=f>\n<parameter=";
  const std::string json = R"(<tool_call>{"name": "f", "arguments": {)";
  const std::string words = repeated("so ", 100);
  const std::string list = "[" + repeated("[1],", 100);
  EXPECT_EQ(sent(tagged + "a>\n[1, </parameter> 2\n"), R"({"a":"[1, </parameter> 2)");
  EXPECT_EQ(sent(tagged + "new>\n" + words), "{\"new\":\"" + words);
  EXPECT_EQ(sent(tagged + "list>\n" + list) + ",", "{\"list\":" + list);
  EXPECT_EQ(sent(json + "\"a\": \"" + words), "{\"a\":\"" + words);
}

TEST_F(ToolCalls, StreamedJsonIsRepairedToo) {
  const std::string words = repeated("so ", 100);
  EXPECT_EQ(Reading()(json_call("{'a': '" + words + "', 'a': 'x', 'n': '1', 'b': 2}")).calls,
            (Calls{{"f", R"({"a":")" + words + R"(","n":1,"b":"2"})"}}));
}

TEST_F(ToolCalls, WhatBreaksAfterItWasSentDoesNotPassForGood) {
  const std::string list = "[" + repeated("1,", 100);
  EXPECT_EQ(Reading()(tagged_call({{"list", list + "two]"}})).calls.at(0).second,
            "{\"list\":" + list + R"({"unparsed":"two]"}]})");
  const ParsedReply reply = Reading()(json_call("{\"list\": " + list + "1 and so on]}"));
  EXPECT_TRUE(reply.cut);
  EXPECT_THAT(reply.calls.at(0).second, HasSubstr("and so on"));
}

TEST_F(ToolCalls, StopStringsMatchInTextOnly) {
  const Reading read = {.stops = {"x", "ab", "<"}};
  EXPECT_EQ(read("a\n" + call_ + "b x\n" + call_),
            (ParsedReply{.answer = "ab ", .calls = {parsed_}}));
  EXPECT_EQ(read("a\n<tool_call> no"), ParsedReply{.answer = "a\n"});
}

TEST_F(ToolCalls, FollowTheRules) {
  EXPECT_EQ(Reading{.rules = {}}(call_), ParsedReply{.answer = call_});
  Reading read;
  read.rules.single = true;
  EXPECT_EQ(read(call_ + "\n" + call_), (ParsedReply{.answer = call_, .calls = {parsed_}}));
  read.rules.exact = true;
  read.reasoning = Reasoning::kOpen;
  EXPECT_THAT(read("<function=f>\n</function>").calls, testing::IsEmpty());
  EXPECT_THAT(read("</think><function=f>\n</function>").calls, testing::IsEmpty());
}

}  // namespace
}  // namespace lockstep
