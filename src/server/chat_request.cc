#include "server/requests.h"

#include "server/choices.h"
#include "server/translation.h"

namespace lockstep::server {
namespace {

Message read_message(const Field& field) {
  Message message;
  const Field role = field.required()["role"];
  if (role.is("tool") || role.is("function")) refuse_tools(role);
  message.role = read_role(role);
  if (const Field calls = field["tool_calls"]; calls.size() > 0) refuse_tools(calls);
  if (const Field call = field["function_call"]) refuse_tools(call);
  if (const Field content = field["content"]) read_openai_content(content, message.content);
  message.reasoning = field["reasoning_content"].string_or("");
  if (message.reasoning.empty()) message.reasoning = field["reasoning"].string_or("");
  return message;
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
  require_no_client_tools(root["tools"], root["tool_choice"], root["tool_choice"]);
  require_no_client_tools(root["functions"], root["function_call"], root["function_call"]);
  if (const Field source = root["chat_template"]) {
    source.refuse("is not supported: the server uses the model's own");
  }

  Conversation conversation;
  const Field messages = root["messages"];
  if (messages.required().size() == 0) messages.refuse("must not be empty");
  const std::vector<Field> entries = list_messages(messages);
  conversation.messages.reserve(entries.size());
  for (const Field& entry : entries) conversation.messages.push_back(read_message(entry));
  read_thinking(root, conversation);

  const Field continued = root["continue_final_message"];
  conversation.continue_last = continued.boolean_or(false);
  if (conversation.continue_last && conversation.messages.back().role != "assistant") {
    continued.refuse("needs a last message of the role assistant");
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
