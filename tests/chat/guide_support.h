#pragma once

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "chat/chat_model.h"

namespace lockstep::testing {

inline constexpr const char* kPlaceSchema = R"({"type": "object", "properties": {
    "city": {"enum": ["Oslo", "Köln"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"], "additionalProperties": false})";

inline Tool tool(const std::string& name, const std::string& schema, bool strict = false) {
  return {name,
          R"({"type": "function", "function": {"name": ")" + name + R"(", "parameters": )" +
              schema + "}}",
          schema, strict};
}

// The parts of a request that a guide goes by.
struct Wishes {
  std::optional<bool> thinking;
  std::optional<int> budget;
  std::optional<std::string> schema;
  std::vector<Tool> tools;
  ToolChoice choice;
  std::string question = "What is 17 + 25?";
  std::string start;  // of the reply
};

inline ChatRequest request_for(const Wishes& wishes) {
  Conversation conversation;
  conversation.messages.push_back({"user", wishes.question});
  conversation.continue_last = !wishes.start.empty();
  if (conversation.continue_last) conversation.messages.push_back({"assistant", wishes.start});
  conversation.thinking = wishes.thinking;
  conversation.tools = wishes.tools;
  conversation.tool_choice = wishes.choice;
  conversation.think_budget = wishes.budget;
  ChatRequest request;
  request.prompt = std::move(conversation);
  request.schema = wishes.schema;
  return request;
}

// What the reply parser makes of a reply.
struct Parsed {
  ReplyEvents events() {
    return {.on_token = [this](const Draw& draw, std::string_view) { draws.push_back(draw); },
            .on_reasoning = [this](std::string_view text) { reasoning += text; },
            .on_answer = [this](std::string_view text) { answer += text; },
            .on_call = [this](std::string_view name) { calls.push_back({"", std::string(name)}); },
            .on_arguments = [this](std::string_view text) { calls.back().arguments += text; },
            .on_end = [this](const ReplyEnd& ending) { end = ending; }};
  }

  std::vector<Draw> draws;
  std::string reasoning;
  std::string answer;
  std::vector<ToolCall> calls;
  ReplyEnd end;
};

// It must satisfy kPlaceSchema.
inline void expect_place(const std::string& json) {
  EXPECT_THAT(nlohmann::json::parse(json).dump(),
              ::testing::MatchesRegex(R"re(\{"city":"(Oslo|Köln)","days":[1-9]\})re"));
}

}  // namespace lockstep::testing
