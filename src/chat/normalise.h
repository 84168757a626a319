// Stock chat templates refuse conversations that clients send every day. This reshapes those, and
// leaves the others as they are.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "chat/request.h"
#include "chat/template_habits.h"

namespace lockstep {

// A message as the template gets it.
struct ShownMessage : Message {
  struct Part {
    size_t source;  // its place among the messages that were given
    size_t offset;  // where it starts in `content`
  };
  std::vector<Part> parts;  // none if it was made up
};

bool is_system(const Message& message);
// Qwen's templates do not count a user's turn that is wholly a tool's result.
bool is_question(const Message& message);

// Appends, with an empty line between two texts that are not empty.
void add_paragraph(std::string& text, std::string_view paragraph);

// `developer` becomes `system`, and the leading system messages become one. A system message that
// the template would refuse, drop or move becomes a marked note in a user's turn at its place.
// Results go into the order of their calls, and both become text if the template would drop them.
// If the template needs a question and there is none, an empty one follows the system message.
std::vector<ShownMessage> normalise(std::span<const Message> messages,
                                    const TemplateHabits& habits);

}  // namespace lockstep
