// The request of POST /v1/responses.
#include <utility>

#include "chat/normalise.h"
#include "server/custom_input.h"
#include "server/history.h"
#include "server/requests.h"
#include "server/responses_tools.h"
#include "server/tools.h"
#include "server/translation.h"

namespace lockstep::server {
namespace {

// Our summary repeats the content, and some clients send back only one of them.
std::string read_reasoning(const Field& item) {
  std::string text;
  for (const char* key : {"content", "summary"}) {
    for (const Field& part : item[key].elements()) add_paragraph(text, part["text"].string());
    if (!text.empty()) break;
  }
  return text;
}

[[noreturn]] void refuse_stored_state(const Field& field) {
  field.refuse(
      "is not supported: this server stores nothing, so send the whole conversation in input");
}

void add_call(const Field& item, std::string arguments, std::vector<Message>& messages) {
  std::string name = flat_name(item["namespace"].string_or(""), item["name"].string());
  turn_of("assistant", messages)
      .calls.push_back({item["call_id"].string_or(""), std::move(name), std::move(arguments)});
}

void read_item(const Field& item, std::vector<Message>& messages) {
  const bool only_an_id = item["id"] && !item["role"] && !item["content"];
  const std::string type = item["type"].string_or(only_an_id ? "item_reference" : "message");
  if (type == "message") {
    const std::string& role = read_role(item["role"]);
    if (role != "assistant") messages.push_back({role});
    read_openai_content(item["content"], turn_of(role, messages).content);
  } else if (type == "reasoning") {
    add_paragraph(turn_of("assistant", messages).reasoning, read_reasoning(item));
  } else if (type == "function_call") {
    add_call(item, read_arguments(item["arguments"]), messages);
  } else if (type == "custom_tool_call") {
    add_call(item, CustomInput::arguments(item["input"].string()), messages);
  } else if (type == "function_call_output" || type == "custom_tool_call_output") {
    messages.push_back({.role = "tool", .call_id = item["call_id"].string_or("")});
    if (const Field output = item["output"]) read_openai_content(output, messages.back().content);
  } else if (type == "item_reference") {
    refuse_stored_state(item);
  } else if (type != "additional_tools" && !is_hosted(type)) {
    item["type"].refuse("is not a type of item that this server reads");
  }
}

std::vector<Message> read_input(const Field& root) {
  std::string instructions = root["instructions"].string_or("");
  const Field input = root["input"];
  if (input.is_string()) {
    return read_history(std::move(instructions), {input}, [](const Field& text, auto& messages) {
      messages.push_back({"user", text.string()});
    });
  }
  if (!input.required().is_array()) input.refuse("must be a string or an array");
  std::vector<Message> messages =
      read_history(std::move(instructions), list_entries(input), read_item);
  if (messages.empty()) input.refuse("must not be empty");
  return messages;
}

void refuse_missing_features(const Field& root) {
  for (const char* key : {"previous_response_id", "conversation", "prompt"}) {
    if (root[key]) refuse_stored_state(root[key]);
  }
  if (root["background"].boolean_or(false)) {
    root["background"].refuse("is not supported: this server stores no responses");
  }
  constexpr std::string_view kNoLogprobs =
      "asks for log-probabilities, which are on /v1/chat/completions only";
  for (const Field& extra : root["include"].elements()) {
    if (extra.is("message.output_text.logprobs")) extra.refuse(kNoLogprobs);
  }
  if (const Field top = root["top_logprobs"]; top && top.integer(0) > 0) top.refuse(kNoLogprobs);
}

}  // namespace

ChatRequest read_responses_request(const Field& root, int vocabulary) {
  refuse_missing_features(root);
  ChatRequest request;
  auto& conversation = request.prompt.emplace<Conversation>();
  conversation.messages = read_input(root);
  ResponsesTools(root).offer(conversation);
  read_thinking(root, conversation);
  read_sampling(root, vocabulary, request);
  request.max_tokens = root["max_output_tokens"].optional_integer(1);
  request.schema = read_format(root["text"]["format"]);
  return request;
}

}  // namespace lockstep::server
