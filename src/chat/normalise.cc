#include "chat/normalise.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

#include "base/error.h"
#include "chat/reply_parser.h"

namespace lockstep {
namespace {

constexpr std::array<std::string_view, 6> kEffortNames = {"minimal", "low",   "medium",
                                                          "high",    "xhigh", "max"};

bool is_system(const Message& message) {
  return message.role == "system" || message.role == "developer";
}

// Qwen's templates do not count a turn that is wholly a tool's result.
bool is_question(const Message& message) {
  const std::string_view text = trimmed(message.content);
  return message.role == "user" &&
         !(text.starts_with("<tool_response>") && text.ends_with("</tool_response>"));
}

std::vector<Message> with_one_leading_system(std::span<const Message> messages) {
  std::vector<Message> result;
  result.reserve(messages.size());
  for (const Message& message : messages) {
    if (!is_system(message)) {
      result.push_back(message);
    } else if (result.size() == 1 && is_system(result.front())) {
      add_paragraph(result.front().content, message.content);
    } else if (result.empty() || !message.content.empty()) {
      result.push_back({"system", message.content, ""});
    }
  }
  return result;
}

// A note shares the turn of the user's message before it or else after it, since some templates
// insist that the roles alternate. Either way, adding messages changes nothing that came before.
std::vector<Message> with_system_notes(std::vector<Message> messages,
                                       const TemplateHabits& habits) {
  std::vector<Message> result;
  result.reserve(messages.size());
  bool only_notes = false;  // in the last turn of the result
  for (Message& message : messages) {
    const bool accepted = &message == messages.data() ? habits.leading_system : habits.later_system;
    const bool note = is_system(message) && !accepted;
    if (note) {
      if (message.content.empty()) continue;
      message.role = "user";
      message.content = fmt::format("<system-note>\n{}\n</system-note>", message.content);
    }
    const bool both_user =
        message.role == "user" && !result.empty() && result.back().role == "user";
    if (both_user && (note || only_notes)) {
      add_paragraph(result.back().content, message.content);
      only_notes = only_notes && note;
    } else {
      result.push_back(std::move(message));
      only_notes = note;
    }
  }
  return result;
}

bool shows_in_order(const TrialRender& render, const std::vector<Message>& messages) {
  const std::string prompt = render(messages, "").value_or("");
  size_t position = 0;
  for (const Message& message : messages) position = prompt.find(message.content, position);
  return position != std::string::npos;
}

}  // namespace

void add_paragraph(std::string& text, std::string_view paragraph) {
  if (!text.empty() && !paragraph.empty()) text += "\n\n";
  text += paragraph;
}

TemplateHabits find_habits(const TrialRender& render) {
  const Message system = {"system", "Trial-system", ""};
  const Message question = {"user", "Trial-question", ""};
  const Message answer = {"assistant", "Trial-answer", ""};
  TemplateHabits habits;
  habits.leading_system = shows_in_order(render, {system, question});
  habits.later_system = shows_in_order(render, {question, answer, system, question}) &&
                        shows_in_order(render, {question, system});
  habits.needs_question = !shows_in_order(render, {system});
  for (const std::string_view name : kEffortNames) {
    if (render({question}, name)) habits.efforts.push_back(name);
  }
  return habits;
}

std::vector<Message> normalise(std::span<const Message> messages, const TemplateHabits& habits) {
  std::vector<Message> result = with_system_notes(with_one_leading_system(messages), habits);
  if (result.empty() || (habits.needs_question && std::ranges::none_of(result, is_question))) {
    const bool after_system = !result.empty() && is_system(result.front());
    result.insert(result.begin() + (after_system ? 1 : 0), Message{"user", "", ""});
  }
  return result;
}

std::string_view effort_name(Effort effort) {
  return effort == Effort::kLow ? "low" : effort == Effort::kMedium ? "medium" : "high";
}

std::string_view accepted_effort(std::string_view wanted, const TemplateHabits& habits) {
  const auto rank = [](std::string_view name) {
    return std::ranges::find(kEffortNames, name) - kEffortNames.begin();
  };
  if (rank(wanted) == std::ssize(kEffortNames)) return wanted;
  if (habits.efforts.empty()) return {};
  // Of two that are equally near, the higher.
  return std::ranges::min(habits.efforts, {}, [&](std::string_view name) {
    return std::pair(std::abs(rank(name) - rank(wanted)), -rank(name));
  });
}

}  // namespace lockstep
