#include "chat/prompt_template.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "chat/json_reader.h"
#include "chat/normalise.h"
#include "chat/reply_parser.h"
#include "chat/tools/types.h"
#include "text/template_source.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

using Json = nlohmann::ordered_json;

void check_messages(const Conversation& conversation) {
  if (conversation.messages.empty()) fail("the conversation has no messages");
  size_t number = 0;
  for (const Message& message : conversation.messages) {
    ++number;
    require_utf8(message.role, fmt::format("the role of message {}", number));
    require_utf8(message.content, fmt::format("the content of message {}", number));
    require_utf8(message.reasoning, fmt::format("the reasoning_content of message {}", number));
    for (const ToolCall& call : message.calls) {
      require_utf8(call.name, fmt::format("the name of a call in message {}", number));
    }
  }
  if (conversation.continue_last && conversation.messages.back().role != "assistant") {
    fail("the last message cannot be continued, since it is not the assistant's");
  }
}

void check_tools(const TemplateHabits& habits) {
  if (!habits.tools)
    fail("the model takes no tools, since its chat template has no place for them");
  if (habits.call_syntax == CallSyntax::kNone) {
    fail(
        "the model takes no tools, since its chat template writes calls in an unknown way: only "
        "<tool_call> around <function=NAME> or around a JSON object can be read");
  }
}

// An ordered object copies its members when it grows, so each of these gets its largest last.
Json calls_json(const std::vector<ToolCall>& calls) {
  Json list = Json::array();
  for (const ToolCall& call : calls) {
    Json& entry = list.emplace_back(Json{{"id", call.id}, {"type", "function"}});
    entry["function"]["name"] = call.name;
    entry["function"]["arguments"] = salvage_object(call.arguments);
  }
  return list;
}

// Unless they are given its reasoning, Qwen's templates take a reply up to that tag for it.
bool quotes_close_tag(const Message& message) {
  return message.role == "assistant" && !trimmed(message.content).starts_with(kOpenTag) &&
         message.content.find("`</think>`") != std::string::npos;
}

void add_conversation(Json& data, const auto& messages, const std::vector<Tool>& tools) {
  if (!tools.empty()) {
    Json& definitions = data["tools"] = Json::array();
    for (const Tool& tool : tools) {
      if (!tool.deferred) definitions.push_back(salvage_object(tool.definition));
    }
  }
  std::map<std::string_view, std::string_view> called;  // names by id
  Json& list = data["messages"] = Json::array();
  for (const Message& message : messages) {
    Json& entry = list.emplace_back();
    entry["role"] = message.role;
    if (!message.call_id.empty()) {
      entry["tool_call_id"] = message.call_id;
      const auto name = called.find(message.call_id);
      if (name != called.end()) entry["name"] = name->second;
    }
    entry["content"] = message.content;
    if (!message.reasoning.empty() || quotes_close_tag(message)) {
      entry["reasoning_content"] = message.reasoning;
    }
    if (!message.calls.empty()) entry["tool_calls"] = calls_json(message.calls);
    for (const ToolCall& call : message.calls) {
      called[call.id] = call.name;
      if (call.name.size() > kMaxTagName) called.erase(call.id);  // each result would repeat it
    }
  }
}

// The conversation's own switches win over its variables.
Json template_variables(const Conversation& conversation, const TemplateHabits& habits) {
  constexpr const char* kEffort = "reasoning_effort";
  Json data = conversation.variables.empty()
                  ? Json::object()
                  : read_object(conversation.variables, "the template variables");
  if (conversation.thinking) data["enable_thinking"] = *conversation.thinking;
  if (conversation.effort) data[kEffort] = effort_name(*conversation.effort);
  const auto given = data.find(kEffort);
  if (given == data.end() || !(given->is_string() || given->is_null())) return data;

  const std::string wanted = given->is_null() ? "" : given->get<std::string>();
  data.erase(given);
  if (wanted == "none") {
    data.emplace("enable_thinking", false);
  } else if (const std::string_view name = accepted_effort(wanted, habits); !name.empty()) {
    data[kEffort] = name;
  }
  return data;
}

void append_data(jinja::Rendered& prompt, std::string_view text, jinja::Origin origin) {
  const size_t begin = prompt.text.size();
  if (!text.empty()) prompt.from_data.push_back({begin, begin + text.size(), origin});
  prompt.text += text;
}

// Some clients write the reasoning into the content, tags and all.
Message with_reasoning_apart(const Message& message) {
  if (!message.reasoning.empty() || !trimmed(message.content).starts_with(kOpenTag)) return message;
  const std::string_view text =
      std::string_view(message.content).substr(message.content.find(kOpenTag) + kOpenTag.size());
  const auto from_line = [](std::string_view rest) {
    return std::string(rest.substr(std::min(rest.find_first_not_of("\r\n"), rest.size())));
  };
  const size_t close = text.find(kCloseTag);
  if (close == std::string_view::npos) return {message.role, "", from_line(text)};
  return {message.role, from_line(text.substr(close + kCloseTag.size())),
          from_line(text.substr(0, close))};
}

// Writes the start of a reply after the opening of its turn, as the model would have written it.
// The template cannot do so: it trims the text and closes the turn.
Reasoning append_reply_start(jinja::Rendered& prompt, Reasoning state, const Message& reply,
                             jinja::Origin origin) {
  if (state == Reasoning::kOptional && !reply.reasoning.empty()) {
    prompt.text.append(kOpenTag).append("\n");
    state = Reasoning::kOpen;
  }
  if (state == Reasoning::kOpen) {
    const bool answered = !reply.content.empty();
    append_data(prompt, answered ? trimmed(reply.reasoning) : std::string_view(reply.reasoning),
                origin);
    if (answered) prompt.text.append("\n").append(kCloseTag).append("\n\n");
    if (!trimmed(reply.reasoning).empty()) state = Reasoning::kBegun;
  }
  append_data(prompt, reply.content, origin);
  return reply.content.empty() ? state : Reasoning::kNone;
}

bool covers(std::span<const jinja::Range> ranges, size_t byte) {
  const auto range = std::ranges::upper_bound(ranges, byte, {}, &jinja::Range::end);
  return range != ranges.end() && range->begin <= byte;
}

}  // namespace

PromptTemplate::PromptTemplate(const Checkpoint& checkpoint, const Tokenizer& tokenizer)
    : tokenizer_(tokenizer) {
  auto [source, named_tokens] = read_template_source(checkpoint, tokenizer);
  named_tokens_ = std::move(named_tokens);
  if (!source || source->empty()) {
    why_unusable_ = "the model has no chat template, so it takes only raw text";
    return;
  }
  try {
    require_utf8(*source, "it");
    template_.emplace(*source);
  } catch (const Error& error) {
    why_unusable_ = fmt::format(
        "the model takes only raw text, since its chat template cannot be read: {}", error.what());
    return;
  }
  habits_ = find_habits([this](const std::vector<Message>& messages, const std::vector<Tool>& tools,
                               std::string_view effort) -> std::optional<std::string> {
    Json data;
    add_conversation(data, messages, tools);
    data["enable_thinking"] = true;
    if (!effort.empty()) data["reasoning_effort"] = effort;
    try {
      return apply(data).text;
    } catch (const Error&) {
      return std::nullopt;
    }
  });
}

std::string PromptTemplate::named_token(const std::string& name) const {
  const auto found = named_tokens_.find(name);
  return found == named_tokens_.end() ? "" : found->second;
}

Prompt PromptTemplate::render(const Conversation& conversation,
                              std::optional<std::string_view> scope) const {
  check_messages(conversation);
  const bool may_call = conversation.tool_choice.mode != ToolChoice::Mode::kNone;
  if (usable() && may_call && !conversation.tools.empty()) check_tools(habits_);
  // A reply that has made its calls is finished.
  const bool continued = conversation.continue_last && conversation.messages.back().calls.empty();
  const std::span<const Message> history(conversation.messages.data(),
                                         conversation.messages.size() - (continued ? 1 : 0));
  Json data = template_variables(conversation, habits_);
  std::vector<ShownMessage> shown = normalise(history, habits_);
  add_conversation(data, shown, conversation.tools);

  jinja::Rendered rendered = apply(data);
  Reasoning reasoning = reasoning_after(rendered.text);
  Message start;
  if (continued) {
    const Message& last = conversation.messages.back();
    start = reasoning == Reasoning::kNone ? last : with_reasoning_apart(last);
    reasoning = append_reply_start(rendered, reasoning, start, static_cast<int>(shown.size()));
    shown.push_back({start, {{history.size(), 0}}});
  }
  const auto from_template = [&](size_t begin, size_t end) {
    return !covers(rendered.from_data, begin) && !covers(rendered.from_data, end - 1);
  };
  Encoding encoding = tokenizer_.encode(rendered.text, from_template, scope);
  PromptLayout layout = lay_out(conversation.messages, shown, rendered, encoding, tokenizer_);
  return {std::move(rendered.text), std::move(encoding.tokens), reasoning, std::move(start.content),
          std::move(layout)};
}

jinja::Rendered PromptTemplate::apply(const Json& data) const {
  if (!template_) throw Error(why_unusable_);
  Json constants = {{"add_generation_prompt", true}, {"tools", nullptr}, {"documents", nullptr}};
  for (const auto& [name, spelling] : named_tokens_) constants[name] = spelling;
  return template_->render(data, constants, "messages");
}

}  // namespace lockstep
