// The request of POST /v1/chat/completions.
#include <utility>

#include "server/choices.h"
#include "server/history.h"
#include "server/requests.h"
#include "server/tools.h"
#include "server/translation.h"

namespace lockstep::server {
namespace {

[[noreturn]] void refuse_functions(const Field& field) {
  field.refuse("belongs to the retired form of function calling: use tools and tool_calls");
}

ToolCall read_call(const Field& call) {
  const Field function = call["function"].required();
  return {call["id"].string_or(""), function["name"].string(),
          read_arguments(function["arguments"])};
}

void read_message(const Field& field, std::vector<Message>& messages) {
  Message& message = messages.emplace_back();
  const Field role = field.required()["role"];
  if (role.is("function")) refuse_functions(role);
  if (const Field call = field["function_call"]) refuse_functions(call);
  message.role = role.is("tool") ? "tool" : read_role(role);
  if (const Field content = field["content"]) read_openai_content(content, message.content);
  message.reasoning = field["reasoning_content"].string_or("");
  if (message.reasoning.empty()) message.reasoning = field["reasoning"].string_or("");
  const Field calls = field["tool_calls"];
  if (calls.size() > 0 && !role.is("assistant")) calls.refuse("needs the role assistant");
  for (const Field& call : list_entries(calls)) message.calls.push_back(read_call(call));
  if (role.is("tool")) message.call_id = field["tool_call_id"].string_or("");
}

void read_tools(const Field& root, Conversation& conversation) {
  if (const Field mode = root["function_call"]; !mode.is("none")) {
    if (root["functions"].size() > 0) refuse_functions(root["functions"]);
    if (mode && !mode.is("auto")) refuse_functions(mode);
  }
  const Field choice = root["tool_choice"];
  for (const Field& tool : list_tools(root["tools"])) {
    if (tool["type"].string_or("function") != "function") {
      require_dispensable(tool["type"], choice);
      continue;
    }
    const Field function = tool["function"].required();
    Tool offered;
    offered.name = read_tool_name(function["name"]);
    offered.definition = tool.json().text();
    offered.parameters = read_parameters(function["parameters"]);
    offered.strict = function["strict"].boolean_or(false);
    add_tool(std::move(offered), function["name"], conversation);
  }
  read_openai_choice(root, conversation, [&](const Field& tool) {
    const Field name = tool["function"]["name"];
    allow_tool(name.string(), name, conversation);
  });
}

void require_text_output(const Field& root) {
  constexpr std::string_view kComplaint = "asks for output other than text, which the model lacks";
  if (const Field audio = root["audio"]) audio.refuse(kComplaint);
  const Field modalities = root["modalities"];
  for (size_t index = 0; index < modalities.size(); ++index) {
    if (!modalities.at(index).is("text")) modalities.refuse(kComplaint);
  }
}

}  // namespace

Conversation read_chat_conversation(const Field& root) {
  if (const Field source = root["chat_template"]) {
    source.refuse("is not supported: the server uses the model's own");
  }

  Conversation conversation;
  const Field messages = root["messages"];
  if (messages.required().size() == 0) messages.refuse("must not be empty");
  conversation.messages = read_history("", list_entries(messages), read_message);
  read_tools(root, conversation);
  read_thinking(root, conversation);

  const Field continued = root["continue_final_message"];
  conversation.continue_last = continued.boolean_or(false);
  if (conversation.continue_last && !can_be_continued(conversation.messages.back())) {
    continued.refuse("needs a last message of the role assistant, without calls");
  }
  const Field opened = root["add_generation_prompt"];
  if (!opened.boolean_or(true) && !conversation.continue_last) {
    opened.refuse("may be false only with continue_final_message");
  }
  return conversation;
}

ChatRequest read_chat_request(const Field& root, int vocabulary) {
  require_text_output(root);
  ChatRequest request = read_choice_request(root, vocabulary);
  request.prompt = read_chat_conversation(root);
  const Field limit = root[root["max_completion_tokens"] ? "max_completion_tokens" : "max_tokens"];
  request.max_tokens = read_token_limit(limit);
  if (request.max_tokens == 0) limit.refuse("must be 1 or more, or -1 for no limit");
  return request;
}

}  // namespace lockstep::server
