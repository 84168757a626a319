#include "chat/guide/answer_grammar.h"

#include <fmt/format.h>

#include <iterator>
#include <vector>

#include "chat/tools/place.h"
#include "grammar/schema/schema.h"

namespace lockstep {
namespace {

using grammar::Builder;
using grammar::Node;
using Callees = std::vector<Demands::Callee>;

constexpr int kMaxNewlines = 4;  // before a value or a call
// Of all the tools' schemas. Steps are counted, not timed, so that a request has one grammar.
constexpr size_t kMaxFollowedBytes = 1 << 20;
constexpr size_t kMaxSteps = 10'000'000;
constexpr grammar::Tags kTags = {kParameterTag, ">\n", "\n</parameter>", "\n"};

// From <tool_call> to the arguments. A name holds no control character.
std::string call_head(std::string_view name, CallSyntax syntax) {
  if (syntax == CallSyntax::kTags) return fmt::format("\n{}{}>\n", kFunctionTag, name);
  std::string head = "\n{\"name\": \"";
  for (const char byte : name) {
    if (byte == '"' || byte == '\\') head += '\\';
    head += byte;
  }
  return head + R"(", "arguments": )";
}

// A call, without its <tool_call>.
Node add_call(Builder& builder, const Callees& callees, CallSyntax syntax) {
  if (callees.empty()) return builder.choice({});
  const bool tags = syntax == CallSyntax::kTags;
  size_t steps = 0;
  const auto arguments = [&](std::string_view schema) {
    return tags ? add_arguments(builder, schema, kTags, &steps)
                : add_arguments(builder, schema, &steps);
  };
  const Node free_arguments = arguments("");
  std::vector<Node> options;
  for (const auto& [name, schema] : callees) {
    const Node head = builder.literal(call_head(name, syntax));
    const bool followed = !schema.empty() && steps < kMaxSteps;
    options.push_back(builder.sequence({head, followed ? arguments(schema) : free_arguments}));
  }
  const std::string tail = fmt::format("{}\n{}", tags ? kFunctionEndTag : "}", kCallEndTag);
  return builder.sequence({builder.choice(options), builder.literal(tail)});
}

Node add_value(Builder& builder, const std::optional<std::string_view>& schema) {
  try {
    return schema ? add_schema(builder, *schema) : builder.choice({});
  } catch (const Error& error) {
    throw BadSchema(error.what());
  }
}

std::shared_ptr<const grammar::Grammar> build(const Demands& demands, const Callees& callees) {
  Builder builder;
  const Node newline = builder.literal("\n");
  const Node blanks = builder.sequence(
      {builder.repeat(newline, 0, kMaxNewlines), builder.optional(builder.literal(" "))});
  // A reply that cannot end goes on with what changes nothing.
  const Node end = builder.repeat(newline, 0, demands.endless ? grammar::kUnbounded : 0);
  const Node value = builder.sequence({add_value(builder, demands.schema), end});

  const Node call_tag = builder.literal(kCallTag);
  const Node call = add_call(builder, callees, demands.syntax);
  const Node further = builder.repeat(builder.sequence({blanks, call_tag, call}), 0,
                                      demands.single ? 0 : grammar::kUnbounded);
  const Node calls = builder.sequence({call, further, end});

  const Node calling = builder.sequence({call_tag, calls});
  const bool required = demands.calls == Demands::Calls::kRequired;
  const Node answer = required ? calling : builder.choice({value, calling});
  const Node think = builder.sequence({builder.literal(kOpenTag), blanks});
  const auto from = [&](Entry entry, Node node) {
    return builder.sequence({builder.literal(std::string(1, static_cast<char>(entry))), node});
  };
  return builder.finish(builder.choice({
      from(Entry::kValue, builder.sequence({blanks, value})),
      from(Entry::kAnswer, builder.sequence({blanks, answer})),
      from(Entry::kOpening, builder.sequence({blanks, builder.choice({answer, think})})),
      from(Entry::kCall, calls),
  }));
}

// Follows the schemas that come first, as far as `room` holds them. Returns their size.
size_t keep_schemas(Callees& callees, size_t room) {
  size_t kept = 0;
  for (Demands::Callee& callee : callees) {
    if (kept + callee.schema.size() > room) callee.schema = {};
    kept += callee.schema.size();
  }
  return kept;
}

}  // namespace

// It follows half as much of the tools' schemas each time, until the whole fits.
std::shared_ptr<const grammar::Grammar> compile_answer(const Demands& demands) {
  Callees callees = demands.callees;
  for (size_t room = kMaxFollowedBytes;; room /= 2) {
    room = keep_schemas(callees, room);
    try {
      return build(demands, callees);
    } catch (const grammar::TooComplex& error) {
      if (room == 0) throw BadSchema(error.what());
    }
  }
}

std::string answer_key(const Demands& demands) {
  std::string key =
      fmt::format("{:d}{:d}{:d}{:d}{:d}", static_cast<int>(demands.calls), demands.single,
                  static_cast<int>(demands.syntax), demands.endless, demands.schema.has_value());
  const auto add = [&](std::string_view text) {
    fmt::format_to(std::back_inserter(key), "{}:{}", text.size(), text);
  };
  add(demands.schema.value_or(""));
  for (const auto& [name, schema] : demands.callees) {
    add(name);
    add(schema);
  }
  return key;
}

}  // namespace lockstep
