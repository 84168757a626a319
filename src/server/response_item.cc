#include "server/response_item.h"

#include <utility>

#include "server/translation.h"

namespace lockstep::server {
namespace {

struct Names {
  std::string_view type;
  std::string_view id_prefix;
  std::string_view text_event;
  std::string_view text_key;
};

const Names& names_of(Item::Type type) {
  static constexpr Names kNames[] = {
      {"reasoning", "rs_", "reasoning_text", "text"},
      {"message", "msg_", "output_text", "text"},
      {"function_call", "fc_", "function_call_arguments", "arguments"},
      {"custom_tool_call", "ctc_", "custom_tool_call_input", "input"}};
  return kNames[static_cast<size_t>(type)];
}

Item new_item(Item::Type type) { return {.type = type, .id = fresh_id(names_of(type).id_prefix)}; }

}  // namespace

Item Item::reasoning(bool summarised) {
  Item item = new_item(Type::kReasoning);
  item.summarised = summarised;
  return item;
}

Item Item::message() { return new_item(Type::kMessage); }

Item Item::call(Callee callee) {
  Item item = new_item(callee.custom ? Type::kCustomCall : Type::kFunctionCall);
  item.callee = std::move(callee);
  item.call_id = fresh_id("call_");
  return item;
}

std::string_view Item::append(std::string_view piece) {
  const size_t before = text.size();
  text += type == Type::kCustomCall ? input.push(piece) : piece;
  return std::string_view(text).substr(before);
}

std::string_view Item::text_event() const { return names_of(type).text_event; }

std::string_view Item::text_key() const { return names_of(type).text_key; }

JsonObject Item::content_part() const {
  if (type == Type::kReasoning) return {{"type", "reasoning_text"}, {"text", text}};
  return {{"type", "output_text"},
          {"text", text},
          {"annotations", JsonArray()},
          {"logprobs", JsonArray()}};
}

JsonObject Item::summary_part() const { return {{"type", "summary_text"}, {"text", text}}; }

JsonObject Item::json() const {
  JsonObject item = {{"id", id}, {"type", names_of(type).type}, {"status", status}};
  if (is_call()) {
    if (!callee.space.empty()) item.add("namespace", callee.space);
    return item.add("name", callee.name).add("call_id", call_id).add(text_key(), text);
  }
  // It has no parts until it has text.
  JsonArray content;
  JsonArray summary;
  if (!text.empty()) content.add(content_part());
  if (!text.empty() && summarised) summary.add(summary_part());
  item.add("content", content);
  return type == Type::kReasoning ? item.add("summary", summary) : item.add("role", "assistant");
}

}  // namespace lockstep::server
