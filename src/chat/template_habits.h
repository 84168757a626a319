// What one chat template accepts and how it writes, found by rendering trial conversations.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "chat/reply.h"
#include "chat/request.h"

namespace lockstep {

struct TemplateHabits {
  bool leading_system = false;  // renders a system message that comes first
  bool later_system = false;    // renders any other where it stands
  bool needs_question = false;  // refuses a conversation with no message from the user
  bool tools = false;           // shows the definitions of tools
  bool calls = false;           // shows the calls of an earlier reply
  bool results = false;         // shows messages with the role "tool"
  // Drops earlier reasoning at a user's turn, unless that is wholly in <tool_response>.
  bool question_drops_reasoning = false;
  CallSyntax call_syntax = CallSyntax::kNone;
  std::vector<std::string_view> efforts;  // the usual `reasoning_effort` names that it accepts
};

// The prompt for these messages and tools as they are and, unless it is empty, this effort.
// Nothing if the template refuses.
using TrialRender = std::function<std::optional<std::string>(
    const std::vector<Message>&, const std::vector<Tool>&, std::string_view effort)>;

TemplateHabits find_habits(const TrialRender& render);

std::string_view effort_name(Effort effort);

// The accepted name that is nearest to `wanted`, or empty if there is none. A name that is not one
// of the usual ones is the template's to judge, and comes back as it is.
std::string_view accepted_effort(std::string_view wanted, const TemplateHabits& habits);

}  // namespace lockstep
