#include "server/chat_messages.h"

#include "chat/normalise.h"
#include "server/translation.h"

namespace lockstep::server {
namespace {

std::string read_part(const Field& part) {
  const Field type = part.required()["type"];
  const std::string& name = type.string();
  if (name == "text" || name == "input_text" || name == "output_text") return part["text"].string();
  if (name == "refusal") return part["refusal"].string();
  for (const std::string_view kind : {"image", "audio", "video", "file"}) {
    // As in image_url and input_audio.
    if (name.find(kind) != std::string::npos) return omitted_note(kind);
  }
  if (name == "tool_use" || name == "tool_result") refuse_tools(part);
  type.refuse("must be text, refusal, image_url, input_audio, video_url or file");
}

std::string read_content(const Field& content) {
  if (content.is_string()) return content.string();
  if (content && !content.is_array()) content.refuse("must be a string or an array of parts");
  std::string text;
  for (size_t index = 0; index < content.size(); ++index) {
    add_paragraph(text, read_part(content.at(index)));
  }
  return text;
}

Message read_message(const Field& field) {
  Message message;
  const Field role = field.required()["role"];
  message.role = role.string();
  if (role.is("tool") || role.is("function")) refuse_tools(role);
  if (const Field calls = field["tool_calls"]; calls.size() > 0) refuse_tools(calls);
  if (const Field call = field["function_call"]) refuse_tools(call);
  message.content = read_content(field["content"]);
  message.reasoning = field["reasoning_content"].string_or("");
  if (message.reasoning.empty()) message.reasoning = field["reasoning"].string_or("");
  return message;
}

void require_no_tools(const Field& tools, const Field& choice) {
  if (choice.is("none")) return;
  if (tools.size() > 0) refuse_tools(tools);
  if (choice && !choice.is("auto")) refuse_tools(choice);
}

}  // namespace

Conversation read_chat_conversation(const Field& root) {
  require_no_tools(root["tools"], root["tool_choice"]);
  require_no_tools(root["functions"], root["function_call"]);
  if (const Field source = root["chat_template"]) {
    source.refuse("is not supported: the server uses the model's own");
  }

  Conversation conversation;
  const Field messages = root["messages"];
  if (messages.required().size() == 0) messages.refuse("must not be empty");
  for (size_t index = 0; index < messages.size(); ++index) {
    conversation.messages.push_back(read_message(messages.at(index)));
  }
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

}  // namespace lockstep::server
