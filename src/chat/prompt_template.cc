#include "chat/prompt_template.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "chat/reply_parser.h"
#include "text/template_source.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

using Json = nlohmann::json;
using OrderedJson = nlohmann::ordered_json;

// Values are walked recursively, and an ordered object is searched in linear time for each key.
void check_size(const Json& value, int depth) {
  constexpr int kMaxDepth = 64;
  constexpr size_t kMaxMembers = 4096;
  if (!value.is_structured()) return;
  if (depth == kMaxDepth) fail("the template variables nest more than {} deep", kMaxDepth);
  if (value.is_object() && value.size() > kMaxMembers) {
    fail("an object in the template variables has more than {} members", kMaxMembers);
  }
  for (const Json& element : value) check_size(element, depth + 1);
}

// An ordered object copies all that it holds whenever it grows, so that OrderedJson::parse() copies
// a deep value several times at each level. This gives an object its full size before its members.
class OrderedBuilder final : public nlohmann::json_sax<OrderedJson> {
 public:
  OrderedJson take() { return std::move(open_.front().values.front()); }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string& /*digits*/) override { return add(value); }
  bool string(std::string& value) override { return add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return open(); }
  bool start_array(size_t /*size*/) override { return open(); }
  bool end_array() override { return add(close().values); }

  bool key(std::string& key) override {
    open_.back().keys.push_back(std::move(key));
    return true;
  }

  bool end_object() override {
    Members members = close();
    OrderedJson::object_t object;
    object.reserve(members.keys.size());
    for (size_t index = 0; index < members.keys.size(); ++index) {
      object[members.keys[index]] = std::move(members.values[index]);
    }
    return add(std::move(object));
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    return false;
  }

 private:
  struct Members {
    std::vector<std::string> keys;
    OrderedJson::array_t values;
  };

  bool add(OrderedJson value) {
    open_.back().values.push_back(std::move(value));
    return true;
  }

  bool open() {
    open_.emplace_back();
    return true;
  }

  Members close() {
    Members members = std::move(open_.back());
    open_.pop_back();
    return members;
  }

  std::vector<Members> open_ = std::vector<Members>(1);  // the first holds the document
};

OrderedJson parse_variables(std::string_view text) {
  if (text.empty()) return OrderedJson::object();
  const Json unordered = Json::parse(text, nullptr, false);
  if (!unordered.is_object()) fail("the template variables are not a JSON object");
  check_size(unordered, 0);
  OrderedBuilder builder;
  OrderedJson::sax_parse(text, &builder);
  return builder.take();
}

void check_messages(const Conversation& conversation) {
  if (conversation.messages.empty()) fail("the conversation has no messages");
  size_t number = 0;
  for (const Message& message : conversation.messages) {
    ++number;
    require_utf8(message.role, fmt::format("the role of message {}", number));
    require_utf8(message.content, fmt::format("the content of message {}", number));
    require_utf8(message.reasoning, fmt::format("the reasoning_content of message {}", number));
  }
  if (conversation.continue_last && conversation.messages.back().role != "assistant") {
    fail("the last message cannot be continued, since it is not the assistant's");
  }
}

OrderedJson messages_json(const std::vector<Message>& messages) {
  OrderedJson list = OrderedJson::array();
  for (const Message& message : messages) {
    OrderedJson& entry = list.emplace_back();
    entry["role"] = message.role;
    entry["content"] = message.content;
    if (!message.reasoning.empty()) entry["reasoning_content"] = message.reasoning;
  }
  return list;
}

// The conversation's own switches win over its variables.
OrderedJson template_variables(const Conversation& conversation, const TemplateHabits& habits) {
  constexpr const char* kEffort = "reasoning_effort";
  OrderedJson data = parse_variables(conversation.variables);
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

void append_data(jinja::Rendered& prompt, std::string_view text) {
  if (!text.empty())
    prompt.from_data.push_back({prompt.text.size(), prompt.text.size() + text.size()});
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
Reasoning append_reply_start(jinja::Rendered& prompt, const Message& start) {
  Reasoning state = reasoning_after(prompt.text);
  const Message reply = state == Reasoning::kNone ? start : with_reasoning_apart(start);
  if (state == Reasoning::kOptional && !reply.reasoning.empty()) {
    prompt.text.append(kOpenTag).append("\n");
    state = Reasoning::kOpen;
  }
  if (state == Reasoning::kOpen) {
    const bool answered = !reply.content.empty();
    append_data(prompt, answered ? trimmed(reply.reasoning) : std::string_view(reply.reasoning));
    if (answered) prompt.text.append("\n").append(kCloseTag).append("\n\n");
    if (!trimmed(reply.reasoning).empty()) state = Reasoning::kBegun;
  }
  append_data(prompt, reply.content);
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
  habits_ = find_habits([this](const std::vector<Message>& messages,
                               std::string_view effort) -> std::optional<std::string> {
    OrderedJson data;
    data["messages"] = messages_json(messages);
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

Prompt PromptTemplate::render(const Conversation& conversation) const {
  check_messages(conversation);
  const std::span<const Message> history(
      conversation.messages.data(),
      conversation.messages.size() - (conversation.continue_last ? 1 : 0));
  OrderedJson data = template_variables(conversation, habits_);
  data["messages"] = messages_json(normalise(history, habits_));

  jinja::Rendered rendered = apply(data);
  const Reasoning reasoning = conversation.continue_last
                                  ? append_reply_start(rendered, conversation.messages.back())
                                  : reasoning_after(rendered.text);
  std::vector<Token> tokens = tokenizer_.encode(rendered.text, [&](size_t begin, size_t end) {
    return !covers(rendered.from_data, begin) && !covers(rendered.from_data, end - 1);
  });
  return {std::move(rendered.text), std::move(tokens), reasoning};
}

jinja::Rendered PromptTemplate::apply(const OrderedJson& data) const {
  if (!template_) throw Error(why_unusable_);
  OrderedJson constants = {
      {"add_generation_prompt", true}, {"tools", nullptr}, {"documents", nullptr}};
  for (const auto& [name, spelling] : named_tokens_) constants[name] = spelling;
  return template_->render(data, constants);
}

}  // namespace lockstep
