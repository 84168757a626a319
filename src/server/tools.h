// What the APIs have in common about the tools that a request offers.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "chat/request.h"
#include "server/fields.h"

namespace lockstep::server {

inline constexpr size_t kMaxTools = 1024;
inline constexpr size_t kMaxToolNameBytes = 256;

// The elements of an array of tools, which must not be too many.
std::vector<Field> list_tools(const Field& field);

// A name that a model can write in a call.
const std::string& read_tool_name(const Field& field);

// A schema as JSON, or empty if it is absent. What it says is never a reason to refuse it.
std::string read_parameters(const Field& field);

// Those of an earlier call: a string, which may be cut off, or the object itself.
std::string read_arguments(const Field& field);

// With a definition in the form of Chat Completions, which is what templates expect.
Tool function_tool(std::string name, std::string_view description, std::string parameters,
                   bool strict);

// Refuses a name that is taken. `field` is where the tool's name came from.
void add_tool(Tool tool, const Field& field, Conversation& conversation);

// Whether a tool, or a call of one, is run by the API's vendor. Those are left out. They are known
// by how their type begins, since it may end in a date.
bool is_hosted(std::string_view type);

// Passes a tool of a type that has no schema if it is hosted, or if the `mode` of the choice is
// "none". To drop any other would take an ability from the client in silence.
void require_dispensable(const Field& type, const Field& mode);

// "auto", "none", or the API's word for a call that is required.
ToolChoice::Mode read_choice_mode(const Field& field, std::string_view required);

// Adds a tool to those that may be called. `field` is where its name came from.
void allow_tool(const std::string& name, const Field& field, Conversation& conversation);

// Reads tool_choice and parallel_tool_calls of OpenAI's two APIs, once the tools are read.
// `allow` takes an object that names a tool, and calls allow_tool().
void read_openai_choice(const Field& root, Conversation& conversation,
                        const std::function<void(const Field&)>& allow);

// Refuses `choice` if it requires a call and there is no tool.
void require_callable(const Field& choice, const Conversation& conversation);

}  // namespace lockstep::server
