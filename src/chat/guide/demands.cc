#include "chat/guide/demands.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "base/error.h"
#include "chat/tools/types.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

using Calls = Demands::Calls;
using Mode = ToolChoice::Mode;
using Names = std::set<std::string_view>;

// A name that passes can be written in a call, and in a message.
void check_name(std::string_view name, std::string_view what) {
  require_utf8(name, what);
  if (name.empty() || name.size() > kMaxTagName) {
    fail("{} must have 1 to {} bytes", what, kMaxTagName);
  }
  const auto breaks_tag = [](unsigned char byte) {
    return byte < ' ' || byte == 0x7F || byte == '<' || byte == '>';
  };
  if (std::ranges::any_of(name, breaks_tag)) {
    fail("{} holds '<', '>' or a control character, which a call cannot spell", what);
  }
}

// Strict tools first, and then the smaller schemas.
std::vector<const Tool*> callable_tools(const Conversation& conversation) {
  const Names chosen(conversation.tool_choice.names.begin(), conversation.tool_choice.names.end());
  std::vector<const Tool*> tools;
  for (const Tool& tool : conversation.tools) {
    if (chosen.empty() || chosen.contains(tool.name)) tools.push_back(&tool);
  }
  std::ranges::sort(tools, {}, [](const Tool* tool) {
    return std::tuple(!tool->strict, tool->parameters.size(), std::string_view(tool->name));
  });
  return tools;
}

void add_calls(const Conversation& conversation, Demands& demands) {
  const ToolChoice& choice = conversation.tool_choice;
  const bool required = choice.mode == Mode::kRequired;
  if (required) demands.answer_start = {};
  if (choice.mode == Mode::kNone || !demands.answer_start.empty()) {
    demands.calls = Calls::kForbidden;
    return;
  }
  const std::vector<const Tool*> tools = callable_tools(conversation);
  const bool narrowed = tools.size() < conversation.tools.size() || tools.front()->strict;
  if (!required && !narrowed && !choice.single && !demands.schema) return;

  demands.calls = required ? Calls::kRequired : Calls::kHeld;
  demands.single = choice.single;
  for (const Tool* tool : tools) {
    const bool followed = required || tool->strict;
    demands.callees.push_back({tool->name, followed ? std::string_view(tool->parameters) : ""});
  }
}

}  // namespace

void check_demands(const Conversation& conversation) {
  if (conversation.think_budget.value_or(0) < 0) fail("the thinking budget is negative");
  Names names;
  for (const Tool& tool : conversation.tools) {
    check_name(tool.name, fmt::format("the name of tool {}", names.size() + 1));
    if (!names.insert(tool.name).second) fail("two tools are named '{}'", tool.name);
  }
  if (conversation.tool_choice.mode == Mode::kRequired && names.empty()) {
    fail("a tool call is required, but the request has no tools");
  }
  for (const std::string& name : conversation.tool_choice.names) {
    check_name(name, "the name of a chosen tool");
    if (!names.contains(name)) fail("the chosen tool '{}' is not among the request's tools", name);
  }
}

Demands demands_of(const ChatRequest& request, Reasoning reasoning, std::string_view answer_start,
                   CallSyntax syntax) {
  Demands demands{.reasoning = reasoning, .syntax = syntax, .endless = request.ignore_eos};
  if (request.schema) {
    demands.schema = *request.schema;
    demands.answer_start = answer_start;
  }
  if (const auto* conversation = std::get_if<Conversation>(&request.prompt)) {
    if (reasoning != Reasoning::kNone) demands.think_budget = conversation->think_budget;
    if (!conversation->tools.empty()) add_calls(*conversation, demands);
  }
  return demands;
}

}  // namespace lockstep
