// The cases of a task file: one JSON object on each line, as docs/quality.md describes.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "chat/request.h"
#include "tasks/validator.h"

namespace lockstep::tasks {

struct ExpectedAnswer {
  enum class Match { kExact, kEnd, kContains };

  std::vector<std::string> texts;  // any one will do
  Match match = Match::kExact;
};

// In any order. Arguments that are empty stand for any.
using ExpectedCalls = std::vector<ToolCall>;

using Expectation = std::variant<ExpectedAnswer, ExpectedCalls, Validator>;

// The field that gives each kind of expectation.
inline constexpr std::array<std::string_view, 3> kKindNames = {"answer", "calls", "schema"};

struct Case {
  std::string_view kind() const { return kKindNames[expected.index()]; }

  int line = 0;
  std::string id;  // its number among the cases, unless the file gives one
  Conversation conversation;
  std::optional<int> max_tokens;
  Expectation expected;
};

// Fails with "NAME:LINE: cause", or if there is no case.
std::vector<Case> read_cases(std::string_view text, std::string_view name);

}  // namespace lockstep::tasks
