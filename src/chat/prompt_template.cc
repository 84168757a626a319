#include "chat/prompt_template.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

using Json = nlohmann::json;
using OrderedJson = nlohmann::ordered_json;

struct TokenName {
  const char* variable;  // in templates and in tokenizer_config.json
  const char* gguf_key;
};

constexpr std::array<TokenName, 4> kTokenNames = {{
    {"bos_token", "tokenizer.ggml.bos_token_id"},
    {"eos_token", "tokenizer.ggml.eos_token_id"},
    {"pad_token", "tokenizer.ggml.padding_token_id"},
    {"unk_token", "tokenizer.ggml.unknown_token_id"},
}};

// Null unless it is a string.
const std::string* string_member(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() ? nullptr : found->get_ptr<const std::string*>();
}

// A folder's config has the last word, even where it says that there is no such token.
std::string spelling_of(const TokenName& name, const Json& config, const Metadata& metadata,
                        const Tokenizer& tokenizer) {
  if (const auto entry = config.find(name.variable); entry != config.end()) {
    const std::string* spelling = entry->is_object() ? string_member(*entry, "content")
                                                     : string_member(config, name.variable);
    return spelling != nullptr ? *spelling : "";
  }
  const int64_t id = metadata.integer(name.gguf_key, -1);
  if (id < 0 || id >= tokenizer.size()) return "";
  return tokenizer.decode(std::array{static_cast<Token>(id)});
}

std::optional<std::string> find_source(const Checkpoint& checkpoint, const Json& config) {
  if (auto file = checkpoint.companion("chat_template.jinja")) {
    constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
    return file->substr(file->starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
  }
  if (const std::string* source = string_member(config, "chat_template")) return *source;
  if (const auto named = config.find("chat_template"); named != config.end()) {
    for (const Json& entry : *named) {
      const std::string* name = string_member(entry, "name");
      const std::string* source = string_member(entry, "template");
      if (name != nullptr && source != nullptr && *name == "default") return *source;
    }
  }
  const Metadata& metadata = checkpoint.metadata();
  if (metadata.has("tokenizer.chat_template")) return metadata.string("tokenizer.chat_template");
  return std::nullopt;
}

// An ordered object is copied recursively as it grows, and searched in linear time for each key.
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

OrderedJson parse_variables(std::string_view text) {
  if (text.empty()) return OrderedJson::object();
  const Json unordered = Json::parse(text, nullptr, false);
  if (!unordered.is_object()) fail("the template variables are not a JSON object");
  check_size(unordered, 0);
  return OrderedJson::parse(text);
}

OrderedJson template_data(const Conversation& conversation) {
  if (conversation.messages.empty()) fail("the conversation has no messages");
  OrderedJson data = parse_variables(conversation.variables);
  if (conversation.thinking) data["enable_thinking"] = *conversation.thinking;
  OrderedJson& messages = data["messages"] = OrderedJson::array();
  for (const Message& message : conversation.messages) {
    OrderedJson& entry = messages.emplace_back();
    const auto add = [&](const char* key, const std::string& text) {
      require_utf8(text, fmt::format("the {} of message {}", key, messages.size()));
      entry[key] = text;
    };
    add("role", message.role);
    add("content", message.content);
    if (!message.reasoning.empty()) add("reasoning_content", message.reasoning);
  }
  return data;
}

bool covers(std::span<const jinja::Range> ranges, size_t byte) {
  const auto range = std::ranges::upper_bound(ranges, byte, {}, &jinja::Range::end);
  return range != ranges.end() && range->begin <= byte;
}

}  // namespace

PromptTemplate::PromptTemplate(const Checkpoint& checkpoint, const Tokenizer& tokenizer)
    : tokenizer_(tokenizer) {
  // The tokenizer has already refused a file that is not JSON.
  const Json config =
      Json::parse(checkpoint.companion("tokenizer_config.json").value_or("{}"), nullptr, false);
  for (const TokenName& name : kTokenNames) {
    std::string spelling = spelling_of(name, config, checkpoint.metadata(), tokenizer);
    if (!spelling.empty()) named_tokens_[name.variable] = std::move(spelling);
  }
  const std::optional<std::string> source = find_source(checkpoint, config);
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
  }
}

std::string PromptTemplate::named_token(const std::string& name) const {
  const auto found = named_tokens_.find(name);
  return found == named_tokens_.end() ? "" : found->second;
}

Prompt PromptTemplate::render(const Conversation& conversation) const {
  if (!template_) throw Error(why_unusable_);
  OrderedJson constants = {
      {"add_generation_prompt", true}, {"tools", nullptr}, {"documents", nullptr}};
  for (const auto& [name, spelling] : named_tokens_) constants[name] = spelling;

  jinja::Rendered rendered = template_->render(template_data(conversation), constants);
  std::vector<Token> tokens = tokenizer_.encode(rendered.text, [&](size_t begin, size_t end) {
    return !covers(rendered.from_data, begin) && !covers(rendered.from_data, end - 1);
  });
  return {std::move(rendered.text), std::move(tokens)};
}

}  // namespace lockstep
