// The request of POST /v1/messages.
#include <utility>

#include "chat/normalise.h"
#include "server/requests.h"
#include "server/tools.h"
#include "server/translation.h"

namespace lockstep::server {
namespace {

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

// What only Anthropic can read, and the calls of its hosted tools, as in server_tool_use.
bool is_left_out(std::string_view type) {
  return type == "redacted_thinking" || type.ends_with("_tool_use") ||
         type.ends_with("_tool_result");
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
  } else if (type == "tool_reference") {
    add_paragraph(message.content, block["tool_name"].string());
  } else if (type == "tool_use") {
    if (message.role != "assistant") block.refuse("needs a message of the role assistant");
    message.calls.push_back(
        {block["id"].string_or(""), block["name"].string(), read_arguments(block["input"])});
  } else if (type == "tool_result") {
    block.refuse("must stand directly in a message of the role user");
  } else if (!is_left_out(type)) {
    block["type"].refuse("is not a type of block that this server reads");
  }
}

Message read_result(const Field& block) {
  Message result = {.role = "tool", .call_id = block["tool_use_id"].string_or("")};
  if (const Field content = block["content"]) {
    read_content(content, result.content, [&](const Field& inner) { read_block(inner, result); });
  }
  // No template has a place for the flag.
  if (block["is_error"].boolean_or(false)) result.content.insert(0, "Error: ");
  return result;
}

// A user's results come before the rest of the message, so that they follow their calls.
void read_entry(const Field& entry, std::vector<Message>& messages) {
  const std::string& role = read_role(entry["role"]);
  const Field content = entry["content"];
  const auto is_result = [&](const Field& block) {
    return role == "user" && block["type"].is("tool_result");
  };
  if (content.is_array()) {
    size_t results = 0;
    for (const Field& block : list_entries(content)) {
      if (!is_result(block)) continue;
      messages.push_back(read_result(block));
      ++results;
    }
    if (results > 0 && results == content.size()) return;
  }
  // As in Anthropic's own service, neighbours of one role are one turn.
  Message& turn = turn_of(role, messages);
  read_content(content, turn.content, [&](const Field& block) {
    if (!is_result(block)) read_block(block, turn);
  });
}

std::vector<Message> read_turns(const Field& root) {
  std::vector<Message> messages;
  if (std::string system = root["system"] ? read_system(root["system"]) : ""; !system.empty()) {
    messages.push_back({"system", std::move(system)});
  }
  const Field entries = root["messages"];
  if (entries.required().size() == 0) entries.refuse("must not be empty");
  for (const Field& entry : list_entries(entries)) read_entry(entry, messages);
  return messages;
}

void read_tools(const Field& root, Conversation& conversation) {
  const Field choice = root["tool_choice"];
  const Field mode = choice["type"];
  for (const Field& tool : list_tools(root["tools"])) {
    if (tool["type"].string_or("custom") != "custom") {
      require_dispensable(tool["type"], mode);
      continue;
    }
    const std::string& name = read_tool_name(tool["name"]);
    add_tool(function_tool(name, tool["description"].string_or(""),
                           read_parameters(tool["input_schema"]), tool["strict"].boolean_or(false)),
             tool["name"], conversation);
  }
  if (!choice) return;
  const bool named = mode.is("tool");
  if (named) allow_tool(choice["name"].string(), choice["name"], conversation);
  conversation.tool_choice.mode =
      named ? ToolChoice::Mode::kRequired : read_choice_mode(mode, "any");
  conversation.tool_choice.single = choice["disable_parallel_tool_use"].boolean_or(false);
  require_callable(choice, conversation);
}

}  // namespace

Field messages_format(const Field& root) {
  const Field format = root["output_config"]["format"];
  return format ? format : root["output_format"];
}

ChatRequest read_messages_request(const Field& root, int vocabulary) {
  ChatRequest request;
  auto& conversation = request.prompt.emplace<Conversation>();
  conversation.messages = read_turns(root);
  conversation.continue_last = can_be_continued(conversation.messages.back());
  read_tools(root, conversation);
  conversation.thinking = false;
  read_thinking(root, conversation);
  read_sampling(root, vocabulary, request);
  request.max_tokens = root["max_tokens"].optional_integer(0);
  request.stop_strings = read_stop_strings(root["stop_sequences"]);
  request.schema = read_format(messages_format(root));
  return request;
}

}  // namespace lockstep::server
