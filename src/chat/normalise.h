// Stock chat templates refuse conversations that clients send every day. This reshapes those, and
// leaves the others as they are.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "chat/request.h"

namespace lockstep {

// Appends, with an empty line between two texts that are not empty.
void add_paragraph(std::string& text, std::string_view paragraph);

// What one template accepts.
struct TemplateHabits {
  bool leading_system = false;            // renders a system message that comes first
  bool later_system = false;              // renders any other where it stands
  bool needs_question = false;            // refuses a conversation with no message from the user
  std::vector<std::string_view> efforts;  // the usual `reasoning_effort` names that it accepts
};

// The prompt for these messages and, unless it is empty, this effort. Nothing if it is refused.
using TrialRender =
    std::function<std::optional<std::string>(const std::vector<Message>&, std::string_view effort)>;

TemplateHabits find_habits(const TrialRender& render);

// `developer` becomes `system`, and the leading system messages become one. A system message that
// the template would refuse, drop or move becomes a marked note in a user's turn at its place. If
// the template needs a question and there is none, an empty one follows the system message.
std::vector<Message> normalise(std::span<const Message> messages, const TemplateHabits& habits);

std::string_view effort_name(Effort effort);

// The accepted name that is nearest to `wanted`, or empty if there is none. A name that is not one
// of the usual ones is the template's to judge, and comes back as it is.
std::string_view accepted_effort(std::string_view wanted, const TemplateHabits& habits);

}  // namespace lockstep
