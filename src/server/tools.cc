#include "server/tools.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace lockstep::server {
namespace {

bool is_offered(const std::string& name, const Conversation& conversation) {
  return std::ranges::find(conversation.tools, name, &Tool::name) != conversation.tools.end();
}

}  // namespace

std::vector<Field> list_tools(const Field& field) {
  if (field.size() > kMaxTools) field.refuse(fmt::format("must hold at most {} tools", kMaxTools));
  return field.elements();
}

const std::string& read_tool_name(const Field& field) {
  const std::string& name = field.string();
  const auto is_markup = [](unsigned char byte) {
    return byte < ' ' || byte == '<' || byte == '>';
  };
  if (name.empty() || name.size() > kMaxToolNameBytes || std::ranges::any_of(name, is_markup)) {
    field.refuse(fmt::format("must be 1 to {} bytes, without control characters, < or >",
                             kMaxToolNameBytes));
  }
  return name;
}

std::string read_parameters(const Field& field) { return field ? field.json().text() : ""; }

std::string read_arguments(const Field& field) {
  if (!field) return "{}";
  return field.is_string() ? field.string() : field.json().text();
}

Tool function_tool(std::string name, std::string_view description, std::string parameters,
                   bool strict) {
  JsonObject function = {{"name", name}};
  if (!description.empty()) function.add("description", description);
  if (!parameters.empty()) function.add("parameters", Json::verbatim(parameters));
  const JsonObject definition = {{"type", "function"}, {"function", function}};
  return {std::move(name), definition.text(), std::move(parameters), strict};
}

void add_tool(Tool tool, const Field& field, Conversation& conversation) {
  if (is_offered(tool.name, conversation)) field.refuse("is the name of an earlier tool");
  conversation.tools.push_back(std::move(tool));
}

bool is_hosted(std::string_view type) {
  constexpr std::string_view kStarts[] = {"advisor",     "code_execution",   "code_interpreter",
                                          "file_search", "image_generation", "mcp",
                                          "tool_search", "web_fetch",        "web_search"};
  return std::ranges::any_of(kStarts,
                             [&](std::string_view start) { return type.starts_with(start); });
}

void require_dispensable(const Field& type, const Field& mode) {
  if (is_hosted(type.string()) || mode.is("none")) return;
  type.refuse("is not a type of tool that this server offers: describe it as a function");
}

ToolChoice::Mode read_choice_mode(const Field& field, std::string_view required) {
  if (field.is("auto")) return ToolChoice::Mode::kAuto;
  if (field.is("none")) return ToolChoice::Mode::kNone;
  if (field.is(required)) return ToolChoice::Mode::kRequired;
  field.refuse(fmt::format("must be auto, none or {}, or name a tool", required));
}

void allow_tool(const std::string& name, const Field& field, Conversation& conversation) {
  if (!is_offered(name, conversation)) field.refuse("names no tool that the model is offered");
  std::vector<std::string>& names = conversation.tool_choice.names;
  if (std::ranges::find(names, name) == names.end()) names.push_back(name);
}

void read_openai_choice(const Field& root, Conversation& conversation,
                        const std::function<void(const Field&)>& allow) {
  using Mode = ToolChoice::Mode;
  ToolChoice& choice = conversation.tool_choice;
  choice.single = !root["parallel_tool_calls"].boolean_or(true);
  const Field field = root["tool_choice"];
  if (!field) return;
  if (!field.is_object()) {
    choice.mode = read_choice_mode(field, "required");
  } else if (field["type"].is("allowed_tools")) {
    const Field allowed = field["allowed_tools"] ? field["allowed_tools"] : field;  // Chat nests it
    if (allowed["mode"]) choice.mode = read_choice_mode(allowed["mode"], "required");
    for (const Field& tool : list_tools(allowed["tools"].required())) {
      if (!is_hosted(tool["type"].string_or(""))) allow(tool);
    }
    if (choice.names.empty()) {
      if (choice.mode == Mode::kRequired) allowed["tools"].refuse("must name a tool to call");
      choice.mode = Mode::kNone;
    }
  } else {
    allow(field);
    choice.mode = Mode::kRequired;
    choice.single = true;  // as in OpenAI's service
  }
  require_callable(field, conversation);
}

void require_callable(const Field& choice, const Conversation& conversation) {
  if (conversation.tool_choice.mode == ToolChoice::Mode::kRequired && conversation.tools.empty()) {
    choice.refuse("requires a call, but the model is offered no tool");
  }
}

}  // namespace lockstep::server
