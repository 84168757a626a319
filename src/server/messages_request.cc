// The request of POST /v1/messages.
#include <algorithm>
#include <map>
#include <utility>

#include "chat/normalise.h"
#include "server/history.h"
#include "server/requests.h"
#include "server/tools.h"
#include "server/translation.h"

namespace lockstep::server {
namespace {

std::string read_system(const Field& system) {
  if (!system) return "";
  std::string text;
  read_content(system, text, [&](const Field& block) {
    if (!block["type"].is("text")) block["type"].refuse("must be text");
    add_paragraph(text, block["text"].string());
  });
  return text;
}

// What only Anthropic can read, and the calls of its hosted tools, as in server_tool_use.
bool is_left_out(std::string_view type) {
  return type == "redacted_thinking" || type.ends_with("_tool_use") ||
         type.ends_with("_tool_result");
}

// A deferred tool is defined where it is first named. Among the other tools, it would change the
// prompt's start whenever one is loaded, and the whole conversation would be read again.
class Mentions {
 public:
  explicit Mentions(const std::vector<Tool>& tools) {
    for (const Tool& tool : tools) {
      if (tool.deferred) unseen_.emplace(tool.name, tool.definition);
    }
  }

  std::string_view of(const Field& name) {
    const auto first = unseen_.extract(name.string());
    return first ? first.mapped() : std::string_view(name.string());
  }

 private:
  std::map<std::string_view, std::string_view> unseen_;
};

void read_block(const Field& block, Mentions& mentions, Message& message) {
  const std::string& type = block["type"].string();
  const auto read_inner = [&](const Field& content) {
    read_content(content, message.content,
                 [&](const Field& inner) { read_block(inner, mentions, message); });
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
    add_paragraph(message.content, mentions.of(block["tool_name"]));
  } else if (type == "tool_addition" || type == "tool_removal") {
    const Field tool = block["tool"];
    if (!tool["type"].is("tool_reference")) tool["type"].refuse("must be tool_reference");
    add_paragraph(message.content, type == "tool_addition"
                                       ? "Tool added: " + std::string(mentions.of(tool["name"]))
                                       : "Tool removed: " + tool["name"].string());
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

Message read_result(const Field& block, Mentions& mentions) {
  Message result = {.role = "tool", .call_id = block["tool_use_id"].string_or("")};
  if (const Field content = block["content"]) {
    read_content(content, result.content,
                 [&](const Field& inner) { read_block(inner, mentions, result); });
  }
  // No template has a place for the flag.
  if (block["is_error"].boolean_or(false)) result.content.insert(0, "Error: ");
  return result;
}

// A user's results come before the rest of the message, so that they follow their calls.
void read_entry(const Field& entry, Mentions& mentions, std::vector<Message>& messages) {
  const std::string& role = read_role(entry["role"]);
  const Field content = entry["content"];
  const auto is_result = [&](const Field& block) {
    return role == "user" && block["type"].is("tool_result");
  };
  if (content.is_array()) {
    size_t results = 0;
    for (const Field& block : list_entries(content)) {
      if (!is_result(block)) continue;
      messages.push_back(read_result(block, mentions));
      ++results;
    }
    if (results > 0 && results == content.size()) return;
  }
  // As in Anthropic's own service, neighbours of one role are one turn.
  Message& turn = turn_of(role, messages);
  read_content(content, turn.content, [&](const Field& block) {
    if (!is_result(block)) read_block(block, mentions, turn);
  });
}

std::vector<Message> read_turns(const Field& root, Mentions mentions) {
  const Field entries = root["messages"];
  if (entries.required().size() == 0) entries.refuse("must not be empty");
  return read_history(
      read_system(root["system"]), list_entries(entries),
      [&](const Field& entry, auto& messages) { read_entry(entry, mentions, messages); });
}

void read_tools(const Field& root, Conversation& conversation) {
  const Field choice = root["tool_choice"];
  const Field mode = choice["type"];
  bool hosted_search = false;
  for (const Field& tool : list_tools(root["tools"])) {
    if (tool["type"].string_or("custom") != "custom") {
      require_dispensable(tool["type"], mode);
      hosted_search |= tool["type"].string().starts_with("tool_search");
      continue;
    }
    const std::string& name = read_tool_name(tool["name"]);
    add_tool(function_tool(name, tool["description"].string_or(""),
                           read_parameters(tool["input_schema"]), tool["strict"].boolean_or(false)),
             tool["name"], conversation);
    conversation.tools.back().deferred = tool["defer_loading"].boolean_or(false);
  }
  if (hosted_search || std::ranges::all_of(conversation.tools, &Tool::deferred)) {
    for (Tool& tool : conversation.tools) tool.deferred = false;  // nothing could load them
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
  read_tools(root, conversation);
  conversation.messages = read_turns(root, Mentions(conversation.tools));
  conversation.continue_last = can_be_continued(conversation.messages.back());
  conversation.thinking = false;
  read_thinking(root, conversation);
  read_sampling(root, vocabulary, request);
  request.max_tokens = root["max_tokens"].optional_integer(0);
  request.stop_strings = read_stop_strings(root["stop_sequences"]);
  request.schema = read_format(messages_format(root));
  return request;
}

}  // namespace lockstep::server
