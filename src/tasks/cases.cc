#include "tasks/cases.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/letter_case.h"
#include "chat/reply_parser.h"
#include "server/requests.h"

namespace lockstep::tasks {
namespace {

using server::Field;
using server::JsonArray;
using server::JsonObject;

constexpr std::array kOwnFields = {"id",    "prompt", "system", "max_tokens", "answer",
                                   "match", "calls",  "schema", "note"};
// These are read as Chat Completions reads them.
constexpr std::array kChatFields = {"messages", "tools", "enable_thinking", "reasoning_effort",
                                    "chat_template_kwargs"};

// The case with its names in lower case, and with `prompt` and `system` as messages.
std::string regular_form(std::string_view line) {
  if (!line.starts_with('{') || !nlohmann::json::accept(line)) {
    fail("this line is not a valid JSON object; each case takes exactly one line");
  }
  const server::RequestBody body(line);
  std::map<std::string, Field> fields;
  for (const auto& [key, value] : body.root().members()) {
    const std::string name = lower_case(key);
    if (std::ranges::count(kOwnFields, name) + std::ranges::count(kChatFields, name) == 0) {
      fail("{:?} is not a field of a case; these are {}, {}", key, fmt::join(kOwnFields, ", "),
           fmt::join(kChatFields, ", "));
    }
    if (!fields.emplace(name, value).second) fail("{} is given twice", name);
  }
  if (fields.contains("prompt") == fields.contains("messages"))
    fail("give either prompt or messages");

  JsonObject object;
  for (const auto& [name, value] : fields) object.add(name, value.json());
  if (const auto prompt = fields.find("prompt"); prompt != fields.end()) {
    object.add("messages",
               JsonArray{JsonObject{{"role", "user"}, {"content", prompt->second.string()}}});
  }
  return object.text();
}

std::string text_or_number(const Field& field) {
  if (!field.is_string() && !field.is_number()) field.refuse("must be a string or a number");
  if (field.is_string()) return field.string();
  // Spreadsheets and data frames save 42 as 42.0.
  const std::string digits = field.json().text();
  return digits.substr(0, digits.size() - (digits.ends_with(".0") ? 2 : 0));
}

ExpectedAnswer read_answer(const Field& answer, const Field& match) {
  ExpectedAnswer expected;
  for (const Field& text : answer.is_array() ? answer.elements() : std::vector{answer}) {
    if (trimmed(expected.texts.emplace_back(text_or_number(text))).empty()) text.refuse("is empty");
  }
  if (expected.texts.empty()) answer.refuse("is empty");
  const std::string name = lower_case(trimmed(match.string_or("exact")));
  if (name == "end") {
    expected.match = ExpectedAnswer::Match::kEnd;
  } else if (name == "contains") {
    expected.match = ExpectedAnswer::Match::kContains;
  } else if (name != "exact") {
    match.refuse("must be exact, end or contains");
  }
  return expected;
}

// The calls may be copied from a reply of Chat Completions, wrapper and all.
ExpectedCalls read_calls(const Field& calls, const std::vector<Tool>& tools) {
  if (tools.empty()) calls.refuse("needs tools");
  ExpectedCalls expected;
  for (const Field& entry : calls.elements()) {
    const Field call = entry["function"] ? entry["function"] : entry;
    for (const auto& [key, value] : call.members()) {
      if (key != "name" && key != "arguments") value.refuse("is neither name nor arguments");
    }
    const std::string& name = call["name"].string();
    if (std::ranges::count(tools, name, &Tool::name) == 0)
      call["name"].refuse("is not one of the tools");
    std::string text;
    if (const Field arguments = call["arguments"]) {
      text = arguments.is_string() ? arguments.string() : arguments.json().text();
      try {
        const server::RequestBody checked(text);
      } catch (const Error&) {
        arguments.refuse("must be a JSON object, or a string that holds one");
      }
    }
    expected.push_back({.name = name, .arguments = std::move(text)});
  }
  return expected;
}

void read_case(std::string_view line, Case& task) {
  const server::RequestBody body(regular_form(line));
  const Field root = body.root();
  if (root["id"]) task.id = text_or_number(root["id"]);
  task.max_tokens = root["max_tokens"].optional_integer(1);
  task.conversation = server::read_chat_conversation(root);
  if (const Field system = root["system"]) {
    std::vector<Message>& messages = task.conversation.messages;
    messages.insert(messages.begin(), Message{"system", system.string()});
  }

  if (std::ranges::count_if(kKindNames, [&](auto name) { return root[name].present(); }) != 1) {
    fail("give exactly one of {}", fmt::join(kKindNames, ", "));
  }
  if (root["answer"]) {
    task.expected = read_answer(root["answer"], root["match"]);
  } else if (root["match"]) {
    fail("match needs an answer");
  } else if (root["calls"]) {
    task.expected = read_calls(root["calls"], task.conversation.tools);
  } else {
    task.expected = Validator(root["schema"].json().text());
  }
}

}  // namespace

std::vector<Case> read_cases(std::string_view text, std::string_view name) {
  std::vector<Case> cases;
  std::map<std::string, int> lines;  // by id
  for (int number = 1; !text.empty(); ++number) {
    const size_t length = std::min(text.find('\n'), text.size() - 1) + 1;
    const std::string_view line = trimmed(text.substr(0, length));
    text.remove_prefix(length);
    if (line.empty()) continue;
    Case task{.line = number, .id = std::to_string(cases.size() + 1)};
    try {
      read_case(line, task);
      const auto [first, fresh] = lines.emplace(task.id, number);
      if (!fresh) fail("line {} has the id {:?} already", first->second, task.id);
    } catch (const Error& error) {
      fail("{}:{}: {}", name, number, error.what());
    }
    cases.push_back(std::move(task));
  }
  if (cases.empty()) fail("{} has no cases", name);
  return cases;
}

}  // namespace lockstep::tasks
