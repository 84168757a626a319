#include <gmock/gmock.h>

#include "chat/parsed_reply.h"

namespace lockstep {
namespace {

using testing::EndsWith;
using testing::HasSubstr;

const std::string kCall = tagged_call({{"a", "x"}, {"n", "1"}});
const std::pair<std::string, std::string> kRead = {"f", R"({"a":"x","n":1})"};

std::string json_call(const std::string& arguments) {
  return "<tool_call>\n{\"name\": \"f\", \"arguments\": " + arguments + "}\n</tool_call>";
}

TEST(ToolCalls, ComeBetweenText) {
  const Reading read;
  EXPECT_EQ(read("Well.\n\n" + kCall + "\n" + tagged_call({}, "other") + "\n"),
            (ParsedReply{.answer = "Well.", .calls = {kRead, {"other", "{}"}}}));
  EXPECT_EQ(read("One\n" + kCall + "\ntwo\n"),
            (ParsedReply{.answer = "One\ntwo\n", .calls = {kRead}}));
  EXPECT_EQ(read(kCall + kCall + "\n\ntwo"),
            (ParsedReply{.answer = "two", .calls = {kRead, kRead}}));
}

TEST(ToolCalls, ValuesHoldAnyText) {
  for (const std::string& value : std::vector<std::string>{
           "", "\n", " \n\n x \t\n", "x\r", "a </parameter> b </tool_call>", "x</parameter>",
           "s = '</parameter></function></tool_call>'", "x</parameter>\n</function>\ny",
           "<p>\n</parameter>\n</p>", "x\n</function>\n</tool_call>\ny", "x\n<parameter=other>\ny",
           "```\n</think>", "Write:\n" + tagged_call({{"b", "1"}, {"n", "2"}}) + "\nand so on",
           kCall}) {
    EXPECT_EQ(Reading()(tagged_call({{"a", value}}) + "\n" + kCall),
              (ParsedReply{.calls = {{"f", "{\"a\":" + json_string(value) + "}"}, kRead}}));
  }
}

TEST(ToolCalls, SlipsAreForgiven) {
  const std::string head = "<tool_call>\n<function=f>\n<parameter=a>\nx\n";
  const std::string body = head + "</parameter>\n<parameter=n>\n1";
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
           "<tool_call>\r\n<function=f>\r\n<parameter=a>\r\nx\r\n</parameter>\r\n<parameter=n>\r\n"
           "1\r\n</parameter>\r\n</function>\r\n</tool_call>\r",
           "<tool_call>\n  <function=\"f\">\n  <parameter= a>\nx\n  </parameter>\n"
           "  <parameter=n>\n1\n  </parameter>\n  </function>\n</tool_call>",
           tagged_call({{"a", "x"}, {"a", "again"}, {"n", "1"}}),
           json_call(R"({"a": "x", "n": 1})"),
           json_call("{'a': 'x', n: '1', 'a': [2],}"),
           json_call(R"("{\"a\": \"x\", \"n\": 1}")"),
           json_call(R"({"a": "x", "n": 1}})"),
           json_call(R"({"a": "x", "n": 1)"),
           R"(<tool_call>{"parameters": {"a": "x", "n": 1}, "name": "f"})",
       }) {
    EXPECT_EQ(Reading()(text), ParsedReply{.calls = {kRead}}) << text;
    EXPECT_EQ(Reading()(text + "\n" + kCall), (ParsedReply{.calls = {kRead, kRead}})) << text;
  }
  EXPECT_EQ(Reading()(body + "\n"), ParsedReply{.calls = {kRead}});
  EXPECT_EQ(Reading()(body + "\n</parameter>\nDone."),
            (ParsedReply{.answer = "Done.", .calls = {kRead}}));
  EXPECT_EQ(Reading()("<tool_call>\n<function=f>\n<parameter=a>\n</parameter>\n</function>").calls,
            (Calls{{"f", R"({"a":""})"}}));
  EXPECT_EQ(Reading()("<tool_call>\n{\"name\": \"f\"}").calls, (Calls{{"f", "{}"}}));
}

TEST(ToolCalls, QuotedAndBrokenMarkupIsText) {
  for (const std::string& text : std::vector<std::string>{
           "Like so: " + kCall,
           "`" + kCall + "`",
           "Like `\n" + kCall + "\n`",
           "```xml\n\n" + kCall + "\n```\n",
           "~~~\n```\n\n" + kCall,
           "````\n```\n\n" + kCall,
           "```\n``` x\n\n" + kCall,
           "So:\n\n    " + kCall,
           "> " + kCall,
           "<tool_call> is a tag.\n",
           "<tool_call>\n<function=f> comes next",
           "<function=undeclared>\n</function>",
           "<tool_call>\n</tool_call>",
           "a\n<tool_",
           json_call(R"({"a": "say "hi""})"),
           json_call("[1]"),
           R"(<tool_call>{"name": "f", "a": "x"}</tool_call>)",
           R"(<tool_call>{"name": "f", "arguments": {"a": "x)",
           "{\n\"in an answer\": " + json_string(kCall) + "\n}",
       }) {
    EXPECT_EQ(Reading()(text), ParsedReply{.answer = text});
  }
}

TEST(ToolCalls, FollowQuotesThatHaveEnded) {
  for (const std::string text : {"```c\nx\n```", "~~~\n`\n~~~~ ", "a `b` ``c`d``", "```a```",
                                 "a stray `\n", "<tool_call> is a tag", "So: ```\nx\n```"}) {
    EXPECT_EQ(Reading()(text + "\n" + kCall),
              (ParsedReply{.answer = std::string(trimmed(text)), .calls = {kRead}}));
  }
}

TEST(ToolCalls, InReasoningAreRealOnlyIfTheReplyStopsWithThem) {
  const Reading read = {.reasoning = Reasoning::kOpen};
  const std::string thought = "Hm.\n" + kCall;
  EXPECT_EQ(read(thought + "\n" + kCall + "\n"),
            (ParsedReply{.reasoning = "Hm.", .calls = {kRead, kRead}}));
  EXPECT_EQ(read(thought + "\n</think>\n\nNo."),
            (ParsedReply{.reasoning = thought, .answer = "No."}));
  EXPECT_EQ(read(thought + "\nOr not."), ParsedReply{.reasoning = thought + "\nOr not."});
  EXPECT_EQ(read(thought + "\nYes.\n" + kCall),
            (ParsedReply{.reasoning = thought + "\nYes.", .calls = {kRead}}));
  EXPECT_EQ(read("```\n</think>" + kCall), (ParsedReply{.reasoning = "```", .calls = {kRead}}));
  EXPECT_EQ((Reading{.reasoning = Reasoning::kOpen, .ending = Ending::kCut})(thought),
            ParsedReply{.reasoning = thought});
  EXPECT_EQ(Reading{.reasoning = Reasoning::kOptional}(kCall), ParsedReply{.calls = {kRead}});
}

TEST(ToolCalls, AreNeverCompletedAfterACut) {
  const Reading read = {.ending = Ending::kCut};
  for (const auto& [text, name_end, end] :
       {std::tuple(kCall, "=f>", "</function>"),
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
        EXPECT_EQ(reply, ParsedReply{.calls = {kRead}}) << part;
      }
    }
  }
  const ParsedReply in_example = read("<tool_call>\n<function=f>\n<parameter=a>\n" + kCall + "\nz");
  EXPECT_TRUE(in_example.cut);
  EXPECT_THAT(in_example.calls.at(0).second, EndsWith("</tool_call>\\nz"));
}

TEST(ToolCalls, LongValuesStream) {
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

TEST(ToolCalls, StreamedJsonIsRepairedToo) {
  const std::string words = repeated("so ", 100);
  EXPECT_EQ(Reading()(json_call("{'a': '" + words + "', 'a': 'x', 'n': '1', 'b': 2}")).calls,
            (Calls{{"f", R"({"a":")" + words + R"(","n":1,"b":"2"})"}}));
}

TEST(ToolCalls, WhatBreaksAfterItWasSentDoesNotPassForGood) {
  const std::string list = "[" + repeated("1,", 100);
  EXPECT_EQ(Reading()(tagged_call({{"list", list + "two]"}})).calls.at(0).second,
            "{\"list\":" + list + R"({"unparsed":"two]"}]})");
  const ParsedReply reply = Reading()(json_call("{\"list\": " + list + "1 and so on]}"));
  EXPECT_TRUE(reply.cut);
  EXPECT_THAT(reply.calls.at(0).second, HasSubstr("and so on"));
}

TEST(ToolCalls, StopStringsMatchInTextOnly) {
  const Reading read = {.stops = {"x", "ab", "<"}};
  EXPECT_EQ(read("a\n" + kCall + "b x\n" + kCall), (ParsedReply{.answer = "ab ", .calls = {kRead}}));
  EXPECT_EQ(read("a\n<tool_call> no"), ParsedReply{.answer = "a\n"});
}

TEST(ToolCalls, FollowTheRules) {
  EXPECT_EQ(Reading{.rules = {}}(kCall), ParsedReply{.answer = kCall});
  Reading read;
  read.rules.single = true;
  EXPECT_EQ(read(kCall + "\n" + kCall), (ParsedReply{.answer = kCall, .calls = {kRead}}));
  read.rules.exact = true;
  read.reasoning = Reasoning::kOpen;
  EXPECT_THAT(read("<function=f>\n</function>").calls, testing::IsEmpty());
  EXPECT_THAT(read("</think><function=f>\n</function>").calls, testing::IsEmpty());
}

}  // namespace
}  // namespace lockstep
