#include "server/responses_tools.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <utility>

#include "chat/normalise.h"
#include "server/custom_input.h"
#include "server/tools.h"

namespace lockstep::server {
namespace {

bool is_function(const Field& tool) {
  return tool["type"].is("function") || tool["type"].is("custom");
}

// The grammar is shown to the model, and not enforced.
void describe_input(const Field& format, std::string& description) {
  if (!format["type"].is("grammar")) return;
  add_paragraph(description, fmt::format("The input must match this {} grammar:\n{}",
                                         format["syntax"].string(), format["definition"].string()));
}

}  // namespace

std::string flat_name(std::string_view space, std::string_view name) {
  // Some of Codex's namespaces end in the separator, as mcp__files__ does.
  return fmt::format("{}{}{}", space, space.empty() || space.ends_with("__") ? "" : "__", name);
}

ResponsesTools::ResponsesTools(Field root) : root_(std::move(root)), choice_(root_["tool_choice"]) {
  add_all(root_["tools"]);
  const Field input = root_["input"];
  for (size_t index = 0; input.is_array() && index < input.size(); ++index) {
    const Field item = input.at(index);
    if (item["type"].is("additional_tools")) add_all(item["tools"]);
  }
}

void ResponsesTools::add_all(const Field& tools) {
  for (const Field& tool : list_tools(tools)) {
    if (!tool["type"].is("namespace")) {
      add(tool, "", "");
      continue;
    }
    const std::string& space = read_tool_name(tool["name"]);
    std::string preface = tool["description"].string_or("");
    for (const Field& member : list_tools(tool["tools"])) {
      add(member, space, std::exchange(preface, {}));
    }
  }
}

void ResponsesTools::add(const Field& tool, const std::string& space, std::string preface) {
  if (!is_function(tool)) return require_dispensable(tool["type"], choice_);
  if (entries_.size() == kMaxTools) {
    root_["tools"].refuse(fmt::format("must hold at most {} tools in all", kMaxTools));
  }
  const std::string& name = read_tool_name(tool["name"]);
  const Callee callee = {space, name, tool["type"].is("custom")};
  entries_.push_back({tool, callee, flat_name(space, name), std::move(preface)});
}

void ResponsesTools::offer(Conversation& conversation) const {
  for (const auto& [tool, callee, flat, preface] : entries_) {
    std::string description = preface;
    add_paragraph(description, tool["description"].string_or(""));
    if (callee.custom) describe_input(tool["format"], description);
    std::string parameters =
        callee.custom ? std::string(CustomInput::kParameters) : read_parameters(tool["parameters"]);
    const bool strict = callee.custom || tool["strict"].boolean_or(false);
    add_tool(function_tool(flat, description, std::move(parameters), strict), tool["name"],
             conversation);
  }
  std::set<std::string> spaces;  // each is gone through once, however often it is named
  read_openai_choice(root_, conversation, [&](const Field& tool) {
    const Field name = tool["name"];
    if (is_function(tool)) {
      allow_tool(flat_name(tool["namespace"].string_or(""), name.string()), name, conversation);
    } else if (!tool["type"].is("namespace")) {
      tool["type"].refuse("must be function, custom or namespace");
    } else if (spaces.insert(name.string()).second) {
      allow_namespace(name, conversation);
    }
  });
}

void ResponsesTools::allow_namespace(const Field& name, Conversation& conversation) const {
  const std::string& space = read_tool_name(name);
  const auto is_member = [&](const Entry& entry) { return entry.callee.space == space; };
  if (std::ranges::none_of(entries_, is_member)) name.refuse("names no namespace with tools");
  for (const Entry& entry : entries_) {
    if (is_member(entry)) allow_tool(entry.flat, name, conversation);
  }
}

Callee ResponsesTools::find(const std::string& flat) const {
  const auto entry = std::ranges::find(entries_, flat, &Entry::flat);
  return entry != entries_.end() ? entry->callee : Callee{.name = flat};
}

JsonArray ResponsesTools::echo() const {
  JsonArray tools;
  for (const Field& tool : root_["tools"].elements()) {
    if (is_function(tool) || tool["type"].is("namespace")) tools.add(tool.json());
  }
  return tools;
}

}  // namespace lockstep::server
