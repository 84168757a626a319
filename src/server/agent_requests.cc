#include "server/requests.h"

#include <utility>

#include "chat/normalise.h"
#include "server/translation.h"

namespace lockstep::server {
namespace {

// The last message if it has this role, and otherwise a new one.
Message& turn_of(const std::string& role, std::vector<Message>& messages) {
  if (messages.empty() || messages.back().role != role) messages.push_back({role, "", ""});
  return messages.back();
}

// Claude Code opens its system prompt with a line that differs between conversations.
std::string_view without_billing_line(std::string_view text) {
  if (!text.starts_with("x-anthropic-billing-header:")) return text;
  const size_t end = text.find('\n');
  return end == std::string_view::npos ? std::string_view() : text.substr(end + 1);
}

std::string read_system(const Field& system) {
  if (system.is_string()) return std::string(without_billing_line(system.string()));
  std::string text;
  read_content(system, text, [&](const Field& block) {
    if (!block["type"].is("text")) block["type"].refuse("must be text");
    add_paragraph(text, without_billing_line(block["text"].string()));
  });
  return text;
}

void read_block(const Field& block, Message& message) {
  const std::string& type = block["type"].string();
  const auto read_inner = [&](const Field& content) {
    read_content(content, message.content, [&](const Field& inner) { read_block(inner, message); });
  };
  if (type == "text") {
    add_paragraph(message.content, block["text"].string());
  } else if (type == "thinking") {
    add_paragraph(message.reasoning, block["thinking"].string());
  } else if (type == "image") {
    add_paragraph(message.content, omitted_note("image"));
  } else if (type == "document" && block["source"]["type"].is("text")) {
    add_paragraph(message.content, block["source"]["data"].string());
  } else if (type == "document" && block["source"]["type"].is("content")) {
    read_inner(block["source"]["content"]);
  } else if (type == "document" || type == "container_upload") {
    add_paragraph(message.content, omitted_note("file"));
  } else if (type == "search_result") {
    read_inner(block["content"]);
  } else if (type.ends_with("tool_use") || type.ends_with("tool_result")) {
    refuse_tools(block);
  } else if (type != "redacted_thinking") {
    block["type"].refuse("is not a type of block that this server reads");
  }
}

// As in Anthropic's own service, neighbours of one role are one turn.
std::vector<Message> read_turns(const Field& root) {
  std::vector<Message> messages;
  if (std::string system = root["system"] ? read_system(root["system"]) : ""; !system.empty()) {
    messages.push_back({"system", std::move(system), ""});
  }
  const Field entries = root["messages"];
  if (entries.required().size() == 0) entries.refuse("must not be empty");
  for (const Field& entry : list_messages(entries)) {
    Message& turn = turn_of(read_role(entry["role"]), messages);
    read_content(entry["content"], turn.content,
                 [&](const Field& block) { read_block(block, turn); });
  }
  return messages;
}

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

void read_item(const Field& item, std::vector<Message>& messages) {
  const bool only_an_id = item["id"] && !item["role"] && !item["content"];
  const std::string type = item["type"].string_or(only_an_id ? "item_reference" : "message");
  if (type == "message") {
    const std::string& role = read_role(item["role"]);
    if (role != "assistant") messages.push_back({role, "", ""});
    read_openai_content(item["content"], turn_of(role, messages).content);
  } else if (type == "reasoning") {
    add_paragraph(turn_of("assistant", messages).reasoning, read_reasoning(item));
  } else if (type == "item_reference") {
    refuse_stored_state(item);
  } else if (type.ends_with("_call") || type.ends_with("_output")) {
    refuse_tools(item);
  } else {
    item["type"].refuse("is not a type of item that this server reads");
  }
}

std::vector<Message> read_input(const Field& root) {
  std::vector<Message> messages;
  if (std::string instructions = root["instructions"].string_or(""); !instructions.empty()) {
    messages.push_back({"system", std::move(instructions), ""});
  }
  const Field input = root["input"];
  if (input.is_string()) {
    messages.push_back({"user", input.string(), ""});
  } else if (input.required().is_array()) {
    for (const Field& item : list_messages(input)) read_item(item, messages);
  } else {
    input.refuse("must be a string or an array");
  }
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
  require_plain_text(root["text"]["format"]);
  require_no_client_tools(
      root["tools"], root["tool_choice"], root["tool_choice"],
      {"web_search", "image_generation", "file_search", "code_interpreter", "mcp"});
}

}  // namespace

ChatRequest read_messages_request(const Field& root, int vocabulary) {
  const Field choice = root["tool_choice"];
  require_no_client_tools(
      root["tools"], choice, choice ? choice["type"].required() : choice,
      {"web_search", "web_fetch", "code_execution", "tool_search", "mcp", "advisor"});
  require_plain_text(root["output_config"]["format"]);
  require_plain_text(root["output_format"]);

  ChatRequest request;
  auto& conversation = request.prompt.emplace<Conversation>();
  conversation.messages = read_turns(root);
  conversation.continue_last = conversation.messages.back().role == "assistant";
  conversation.thinking = false;
  read_thinking(root, conversation);
  read_sampling(root, vocabulary, request);
  request.max_tokens = root["max_tokens"].optional_integer(0);
  request.stop_strings = read_stop_strings(root["stop_sequences"]);
  return request;
}

ChatRequest read_responses_request(const Field& root, int vocabulary) {
  refuse_missing_features(root);
  ChatRequest request;
  auto& conversation = request.prompt.emplace<Conversation>();
  conversation.messages = read_input(root);
  read_thinking(root, conversation);
  read_sampling(root, vocabulary, request);
  request.max_tokens = root["max_output_tokens"].optional_integer(1);
  return request;
}

}  // namespace lockstep::server
