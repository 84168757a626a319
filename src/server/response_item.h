#pragma once

#include <string>
#include <string_view>

#include "server/custom_input.h"
#include "server/json.h"
#include "server/responses_tools.h"

namespace lockstep::server {

// The statuses of a response and of its items.
inline constexpr std::string_view kInProgress = "in_progress";
inline constexpr std::string_view kCompleted = "completed";
inline constexpr std::string_view kIncomplete = "incomplete";

// One element of a response's `output`, as it grows.
struct Item {
  enum class Type { kReasoning, kMessage, kFunctionCall, kCustomCall };

  static Item reasoning(bool summarised);
  static Item message();
  static Item call(Callee callee);

  bool is_call() const { return type == Type::kFunctionCall || type == Type::kCustomCall; }

  // Takes a piece of text or of a call's arguments. Gives what that adds to `text`.
  std::string_view append(std::string_view piece);

  // What the stream's events call `text`: in their names, and as a key once it is whole.
  std::string_view text_event() const;
  std::string_view text_key() const;

  JsonObject content_part() const;
  JsonObject summary_part() const;
  JsonObject json() const;

  Type type = Type::kMessage;
  std::string id;
  std::string_view status = kInProgress;
  std::string text;         // or a function's arguments, or a custom tool's input
  bool summarised = false;  // Codex shows only the summary, so the reasoning is its own summary
  Callee callee;
  std::string call_id;
  CustomInput input;
};

}  // namespace lockstep::server
