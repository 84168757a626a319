#include "chat/normalise.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/error.h"
#include "chat/reply_parser.h"

namespace lockstep {
namespace {

std::string as_result(std::string_view text) {
  return fmt::format("<tool_response>\n{}\n</tool_response>", text);
}

bool in_tool_loop(const Message& message) {
  return !message.calls.empty() || message.role == "tool" ||
         (message.role == "user" && !is_question(message));
}

// Adds the content of `other` as a paragraph.
void join(ShownMessage& message, const ShownMessage& other) {
  add_paragraph(message.content, other.content);
  const size_t start = message.content.size() - other.content.size();
  for (const auto& [source, offset] : other.parts)
    message.parts.push_back({source, start + offset});
}

std::vector<ShownMessage> with_one_leading_system(std::span<const Message> messages) {
  std::vector<ShownMessage> result;
  result.reserve(messages.size());
  for (size_t source = 0; source < messages.size(); ++source) {
    const Message& message = messages[source];
    if (!is_system(message)) {
      result.push_back({message, {{source, 0}}});
    } else if (result.size() == 1 && is_system(result.front())) {
      join(result.front(), {message, {{source, 0}}});
    } else if (result.empty() || !message.content.empty()) {
      result.push_back({{"system", message.content}, {{source, 0}}});
    }
  }
  return result;
}

// A prompt shows no ids, so only its order tells which call a result answers. The results of
// `calls` change places among themselves; every other message stays.
void sort_results(const std::vector<ToolCall>& calls, std::span<ShownMessage> following) {
  std::map<std::string_view, size_t> ranks;
  for (const ToolCall& call : calls) ranks.emplace(call.id, ranks.size());
  std::vector<std::vector<ShownMessage>> by_call(ranks.size());
  std::vector<ShownMessage*> places;
  for (ShownMessage& message : following) {
    if (message.role == "assistant" || !message.calls.empty()) break;
    const auto rank = ranks.find(message.call_id);
    if (message.role != "tool" || rank == ranks.end()) continue;
    by_call[rank->second].push_back(std::move(message));
    places.push_back(&message);
  }
  auto place = places.begin();
  for (std::vector<ShownMessage>& results : by_call) {
    for (ShownMessage& result : results) **place++ = std::move(result);
  }
}

// Results share one turn with each other and with a user's message after them.
std::vector<ShownMessage> with_tool_turns_shown(std::vector<ShownMessage> messages,
                                                const TemplateHabits& habits) {
  std::vector<ShownMessage> result;
  result.reserve(messages.size());
  bool after_result = false;
  for (ShownMessage& message : messages) {
    if (!habits.calls) {
      for (const ToolCall& call : std::exchange(message.calls, {})) {
        add_paragraph(
            message.content,
            fmt::format("<tool_call>\n{{\"name\": \"{}\", \"arguments\": {}}}\n</tool_call>",
                        call.name, call.arguments.empty() ? "{}" : call.arguments));
      }
    }
    const bool as_text = message.role == "tool" && !habits.results;
    if (as_text) message = {{"user", as_result(message.content)}, message.parts};
    if (after_result && message.role == "user") {
      join(result.back(), message);
    } else {
      result.push_back(std::move(message));
    }
    after_result = as_text;
  }
  return result;
}

// A note shares the turn of the user's message before it or else after it, since some templates
// insist that the roles alternate. Either way, adding messages changes nothing that came before.
// Amid calls and results it must not pass for a new question, which would drop their reasoning.
std::vector<ShownMessage> with_system_notes(std::vector<ShownMessage> messages,
                                            const TemplateHabits& habits) {
  std::vector<ShownMessage> result;
  result.reserve(messages.size());
  // Of the last turn of the result.
  bool only_notes = false;
  bool in_loop = false;
  for (ShownMessage& message : messages) {
    const bool accepted = &message == messages.data() ? habits.leading_system : habits.later_system;
    const bool note = is_system(message) && !accepted;
    if (note) {
      if (message.content.empty()) continue;
      message.role = "user";
      message.content = fmt::format("<system-note>\n{}\n</system-note>", message.content);
      if (habits.question_drops_reasoning && in_loop) {
        result.push_back({{"user", as_result(message.content)}, message.parts});
        only_notes = false;
        continue;
      }
    }
    const bool both_user =
        message.role == "user" && !result.empty() && result.back().role == "user";
    if (both_user && (note || only_notes)) {
      join(result.back(), message);
      only_notes = only_notes && note;
      in_loop = false;
    } else {
      in_loop = in_tool_loop(message);
      result.push_back(std::move(message));
      only_notes = note;
    }
  }
  return result;
}

}  // namespace

bool is_system(const Message& message) {
  return message.role == "system" || message.role == "developer";
}

bool is_question(const Message& message) {
  const std::string_view text = trimmed(message.content);
  return message.role == "user" &&
         !(text.starts_with("<tool_response>") && text.ends_with("</tool_response>"));
}

void add_paragraph(std::string& text, std::string_view paragraph) {
  if (!text.empty() && !paragraph.empty()) text += "\n\n";
  text += paragraph;
}

std::vector<ShownMessage> normalise(std::span<const Message> messages,
                                    const TemplateHabits& habits) {
  std::vector<ShownMessage> result = with_one_leading_system(messages);
  for (size_t index = 0; index < result.size(); ++index) {
    if (result[index].calls.size() > 1) {
      sort_results(result[index].calls, std::span(result).subspan(index + 1));
    }
  }
  result = with_system_notes(with_tool_turns_shown(std::move(result), habits), habits);
  if (result.empty() || (habits.needs_question && std::ranges::none_of(result, is_question))) {
    const bool after_system = !result.empty() && is_system(result.front());
    result.insert(result.begin() + (after_system ? 1 : 0), ShownMessage{{"user"}});
  }
  return result;
}

}  // namespace lockstep
