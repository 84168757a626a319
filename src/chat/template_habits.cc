#include "chat/template_habits.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

namespace lockstep {
namespace {

constexpr std::array<std::string_view, 6> kEffortNames = {"minimal", "low",   "medium",
                                                          "high",    "xhigh", "max"};

constexpr const char* kTrialTool = R"({"type": "function", "function": {
    "name": "trial_tool", "description": "Trial-purpose", "parameters": {
    "type": "object", "properties": {"key": {"type": "string", "description": "Any"}},
    "required": ["key"]}}})";

bool holds(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

bool shows_in_order(const TrialRender& render, const std::vector<Message>& messages) {
  const std::string prompt = render(messages, {}, "").value_or("");
  size_t position = 0;
  for (const Message& message : messages) position = prompt.find(message.content, position);
  return position != std::string::npos;
}

CallSyntax syntax_of_trial_call(std::string prompt) {
  std::erase_if(prompt, [](char c) { return c == ' ' || c == '\n'; });
  const auto writes = [&](const std::string& call) {
    return holds(prompt, "<tool_call>" + call + "</tool_call>");
  };
  if (writes("<function=trial_tool><parameter=key>Trial-one</parameter></function>")) {
    return CallSyntax::kTags;
  }
  return writes(R"({"name":"trial_tool","arguments":{"key":"Trial-one"}})") ? CallSyntax::kJson
                                                                            : CallSyntax::kNone;
}

void find_tool_habits(const TrialRender& render, const Message& question, TemplateHabits& habits) {
  const std::vector<Tool> tools = {{.name = "trial_tool", .definition = kTrialTool}};
  habits.tools = holds(render({question}, tools, "").value_or(""), "Trial-purpose");

  // Some templates insist on ids of nine letters or digits, and some refuse a second call.
  const ToolCall first = {"trial0001", "trial_tool", R"({"key": "Trial-one"})"};
  const ToolCall second = {"trial0002", "trial_tool", R"({"key": "Trial-two"})"};
  const std::vector<Message> loop = {question,
                                     {"assistant", "", "Trial-reasoning", {first, second}},
                                     {"tool", "Trial-result", "", {}, first.id},
                                     {"tool", "Trial-other", "", {}, second.id}};
  const std::string prompt = render(loop, {}, "").value_or("");
  habits.calls = holds(prompt, "Trial-one") && holds(prompt, "Trial-two");
  habits.results = holds(prompt, "Trial-result");
  if (habits.tools && habits.calls) habits.call_syntax = syntax_of_trial_call(prompt);

  const auto keeps_reasoning = [&](const std::string& text) {
    std::vector<Message> longer = loop;
    longer.push_back({"user", text});
    return holds(render(longer, {}, "").value_or(""), "Trial-reasoning");
  };
  habits.question_drops_reasoning =
      !keeps_reasoning("Trial") && keeps_reasoning("<tool_response>Trial</tool_response>");
}

}  // namespace

TemplateHabits find_habits(const TrialRender& render) {
  const Message system = {"system", "Trial-system"};
  const Message question = {"user", "Trial-question"};
  const Message answer = {"assistant", "Trial-answer"};
  TemplateHabits habits;
  habits.leading_system = shows_in_order(render, {system, question});
  habits.later_system = shows_in_order(render, {question, answer, system, question}) &&
                        shows_in_order(render, {question, system});
  habits.needs_question = !shows_in_order(render, {system});
  find_tool_habits(render, question, habits);
  for (const std::string_view name : kEffortNames) {
    if (render({question}, {}, name)) habits.efforts.push_back(name);
  }
  return habits;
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
