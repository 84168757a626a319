// A reply's pieces added up, and checked against what its events promise.
#pragma once

#include <gmock/gmock.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "chat/reply_parser.h"

namespace lockstep {

using Calls = std::vector<std::pair<std::string, std::string>>;  // names and arguments

struct ParsedReply {
  ParsedReply& add(const ReplyPieces& pieces) {
    for (const auto& [kind, text] : pieces) {
      require_utf8(text, "a piece");
      EXPECT_FALSE(text.empty());
      if (kind == ReplyPiece::Kind::kReasoning) {
        EXPECT_TRUE(answer.empty() && calls.empty());
        reasoning += text;
      } else if (kind == ReplyPiece::Kind::kAnswer) {
        answer += text;
      } else if (kind == ReplyPiece::Kind::kCall) {
        calls.emplace_back(text, "");
      } else {
        calls.at(calls.size() - 1).second += text;
      }
    }
    return *this;
  }

  bool operator==(const ParsedReply&) const = default;

  friend void PrintTo(const ParsedReply& reply, std::ostream* out) {  // NOLINT(*-naming)
    *out << testing::PrintToString(std::tie(reply.reasoning, reply.answer, reply.calls, reply.cut));
  }

  std::string reasoning;
  std::string answer;
  Calls calls;
  bool cut = false;
};

// For one tool, named f.
inline CallRules rules_for(const std::string& schema) {
  const std::vector<Tool> tools = {{.name = "f", .parameters = schema}};
  return {.tools = std::make_shared<const ToolTypes>(tools)};
}

struct Reading {
  // In pieces of `step` bytes.
  ParsedReply operator()(std::string_view bytes, size_t step = 1) const {
    ReplyParser parser(reasoning, stops, rules);
    ParsedReply reply;
    for (size_t at = 0; at < bytes.size(); at += step) {
      reply.add(parser.push(bytes.substr(at, step)));
    }
    reply.add(parser.finish(ending));
    reply.cut = parser.in_call();
    return reply;
  }

  CallRules rules = rules_for(R"({"properties": {"a": {"type": "string"}, "b": {"type": "string"},
      "n": {"type": "integer"}, "list": {"type": "array"}}})");
  Reasoning reasoning = Reasoning::kNone;
  Ending ending = Ending::kStop;
  std::vector<std::string> stops;
};

// As Qwen's template writes it.
inline std::string tagged_call(const Calls& parameters, const std::string& name = "f") {
  std::string text = "<tool_call>\n<function=" + name + ">\n";
  for (const auto& [key, value] : parameters) {
    text.append("<parameter=").append(key).append(">\n").append(value).append("\n</parameter>\n");
  }
  return text + "</function>\n</tool_call>";
}

inline std::string repeated(std::string_view text, size_t times) {
  std::string all;
  while (times-- > 0) all += text;
  return all;
}

}  // namespace lockstep
