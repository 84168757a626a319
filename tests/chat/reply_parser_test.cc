#include "chat/reply_parser.h"

#include <gmock/gmock.h>

#include <array>
#include <random>
#include <tuple>

#include "chat/parsed_reply.h"

namespace lockstep {
namespace {

using Strings = std::vector<std::string>;
using Parsed = std::tuple<std::string, std::string, std::string>;  // reasoning, answer, stop

Parsed parse(Reasoning reasoning, const Strings& pieces, const Strings& stops = {}) {
  ReplyParser parser(reasoning, stops);
  ParsedReply whole;
  for (const std::string& piece : pieces) whole.add(parser.push(piece));
  whole.add(parser.finish(Ending::kStop));
  return {whole.reasoning, whole.answer, parser.stop_string().value_or("")};
}

std::string without_leading_space(std::string text) {
  return text.erase(0, text.find_first_not_of(" \n"));
}

// The definition, on a whole reply.
Parsed parse_whole(Reasoning reasoning, const std::string& bytes, const Strings& stops) {
  Utf8Decoder decoder;
  std::string answer = decoder.push(bytes);
  answer += decoder.finish();
  if (reasoning == Reasoning::kOptional && without_leading_space(answer).starts_with("<think>")) {
    answer = without_leading_space(answer).substr(7);
    reasoning = Reasoning::kOpen;
  }
  std::string thought;
  if (reasoning == Reasoning::kOpen) {
    const size_t close = answer.find("</think>");
    thought = without_leading_space(answer.substr(0, close));
    if (close == std::string::npos) return {thought, "", ""};
    thought.erase(thought.find_last_not_of(" \n") + 1);
    answer = without_leading_space(answer.substr(close + 8));
  }
  for (size_t end = 1; end <= answer.size(); ++end) {
    for (size_t begin = 0; begin < end; ++begin) {
      const std::string part = answer.substr(begin, end - begin);
      if (std::ranges::count(stops, part) > 0) return {thought, answer.substr(0, begin), part};
    }
  }
  return {thought, answer, ""};
}

TEST(ReplyParser, KeepsTheSpaceThatContinuesReasoning) {
  EXPECT_EQ(parse(Reasoning::kBegun, {" think\n</think>\n\nb"}), Parsed(" think", "b", ""));
}

TEST(ReplyParser, SplitsAtTheFirstCloser) {
  EXPECT_EQ(parse(Reasoning::kOpen, {"a <b\n</th", "ink>\n\nc </think>\n"}),
            Parsed("a <b", "c </think>\n", ""));
  EXPECT_EQ(parse(Reasoning::kOptional, {"\n<think>\na\n</think>\n\nb"}), Parsed("a", "b", ""));
  EXPECT_EQ(parse(Reasoning::kOptional, {" <thin", "g><think>"}),
            Parsed("", " <thing><think>", ""));
  EXPECT_EQ(parse(Reasoning::kNone, {"<think>a</think>"}), Parsed("", "<think>a</think>", ""));
  EXPECT_EQ(parse(Reasoning::kOpen, {"a </thi"}), Parsed("a </thi", "", ""));
}

TEST(ReplyParser, StopStringsMatchInTheAnswerOnly) {
  EXPECT_EQ(parse(Reasoning::kOpen, {"END</think>so EN", "EN", "D more"}, {"END"}),
            Parsed("END", "so EN", "END"));
}

TEST(ReplyParser, HoldsBackOnlyWhatIsUncertain) {
  ReplyParser parser(Reasoning::kOpen, Strings{"stop"});
  const auto push = [&](std::string_view bytes) { return ParsedReply().add(parser.push(bytes)); };
  EXPECT_EQ(push("one two\n<").reasoning, "one two");
  EXPECT_EQ(push("3").reasoning, "\n<3");
  EXPECT_EQ(push("</think> a st").answer, "a ");
  EXPECT_EQ(push("ep \n").answer, "step \n");
}

TEST(ReplyParser, AgreesWithTheDefinitionHoweverTheBytesAreCut) {
  const Strings parts = {"<think>", "</think>", "</thi", "<", " ",   "\n",
                         "a",       "a",        "b",     "é", "\xC3"};
  const Strings stop_parts = {"a", "a", "b", "\n", "é", "<", "\uFFFD"};
  std::mt19937 random(1);
  const auto join = [&](const Strings& from, size_t count) {
    std::string text;
    while (count-- > 0) text += from[random() % from.size()];
    return text;
  };
  for (int trial = 0; trial < 20000; ++trial) {
    const auto reasoning =
        std::array{Reasoning::kNone, Reasoning::kOptional, Reasoning::kOpen}[trial % 3];
    const std::string bytes = join(parts, random() % 16);
    Strings stops(random() % 4);
    for (std::string& stop : stops) stop = join(stop_parts, 1 + random() % 4);
    Strings pieces;
    for (size_t at = 0; at < bytes.size(); at += pieces.back().size()) {
      pieces.push_back(bytes.substr(at, random() % 10));
    }
    ASSERT_EQ(parse(reasoning, pieces, stops), parse_whole(reasoning, bytes, stops)) << bytes;
  }
}

}  // namespace
}  // namespace lockstep
