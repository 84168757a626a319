#include "text/template_source.h"

#include <nlohmann/json.hpp>

namespace lockstep {
namespace {

using Json = nlohmann::json;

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

}  // namespace

TemplateSource read_template_source(const Checkpoint& checkpoint, const Tokenizer& tokenizer) {
  // The tokenizer has already refused a file that is not JSON.
  const Json config =
      Json::parse(checkpoint.companion("tokenizer_config.json").value_or("{}"), nullptr, false);
  TemplateSource source{.text = find_source(checkpoint, config)};
  for (const TokenName& name : kTokenNames) {
    std::string spelling = spelling_of(name, config, checkpoint.metadata(), tokenizer);
    if (!spelling.empty()) source.named_tokens[name.variable] = std::move(spelling);
  }
  return source;
}

}  // namespace lockstep
