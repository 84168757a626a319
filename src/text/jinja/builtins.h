// What a template can call.
#pragma once

#include <optional>
#include <string_view>

#include "text/jinja/value.h"

namespace lockstep::jinja {

using Builtin = Value (*)(const Value& subject, const Arguments& arguments);

// As in jinja2, an unknown name fails only when it is reached.
Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments);
bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments);

// A method bound to its owner, or a field of the loop or of a namespace. As in jinja2's immutable
// sandbox, no method changes its owner.
std::optional<Value> find_member(const Value& owner, std::string_view name);
Value call_method(const Value& owner, std::string_view name, const Arguments& arguments);

// All but `namespace`, which is the interpreter's.
std::optional<Value> find_global(std::string_view name);
// What `dict(...)` gives.
Dict make_dict(const Arguments& arguments);

}  // namespace lockstep::jinja
