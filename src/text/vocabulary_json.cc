// Reads the tokenizer of a Hugging Face folder.
#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "formats/model_file.h"
#include "text/splitter.h"
#include "text/vocabulary.h"

namespace lockstep {
namespace {

using Json = nlohmann::json;

constexpr int64_t kMaxTokens = 1 << 20;
constexpr size_t kMaxSteps = 8;  // in a Sequence
constexpr int kMaxDepth = 64;

// The parser spends 80 bytes on each open bracket, so this comes before it.
void check_nesting(std::string_view json, std::string_view what) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < json.size(); ++i) {
    const char letter = json[i];
    if (letter == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (letter == '\\') ++i;
    } else if (letter == '[' || letter == '{') {
      if (++depth > kMaxDepth) fail("{} is nested more than {} levels deep", what, kMaxDepth);
    } else if (letter == ']' || letter == '}') {
      --depth;
    }
  }
}

// Null if it is absent.
const Json& member(const Json& object, const char* key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

bool is_true(const Json& object, const char* key) { return member(object, key) == true; }

const std::string& string_of(const Json& value) { return value.get_ref<const std::string&>(); }

const std::string& type_of(const Json& step) { return string_of(step.at("type")); }

[[noreturn]] void refuse(std::string_view what) {
  fail("the model's tokenizer needs {}, which is not supported", what);
}

// A part of the pipeline is null, one step, or a Sequence that lists its steps under `list`.
std::span<const Json> steps_of(const Json& part, const char* list) {
  if (part.is_null()) return {};
  if (type_of(part) != "Sequence") return {&part, 1};
  const auto& steps = part.at(list).get_ref<const Json::array_t&>();
  if (steps.size() > kMaxSteps) refuse(fmt::format("more than {} {}", kMaxSteps, list));
  return steps;
}

std::string_view split_pattern(const Json& step) {
  const Json& regex = member(step.at("pattern"), "Regex");
  if (regex.is_null()) refuse("a Split at a fixed string");
  // These match every character, so keeping only their matches is the same as isolating them.
  constexpr std::array kKnown = {patterns::kQwen35, patterns::kQwen2, patterns::kLlama3,
                                 patterns::kGpt2};
  const auto known = std::ranges::find(kKnown, string_of(regex));
  if (known == kKnown.end()) refuse("the Split pattern " + quote(string_of(regex)));
  const std::string& behavior = string_of(step.at("behavior"));
  if (behavior != "Isolated" && !(behavior == "Removed" && is_true(step, "invert"))) {
    refuse("the Split behavior " + quote(behavior));
  }
  return *known;
}

std::vector<std::string_view> read_pre_tokenizer(const Json& part) {
  std::vector<std::string_view> stages;
  const auto steps = steps_of(part, "pretokenizers");
  for (const Json& step : steps) {
    if (type_of(step) == "Split") {
      stages.push_back(split_pattern(step));
    } else if (type_of(step) == "Digits") {
      stages.push_back(is_true(step, "individual_digits") ? patterns::kDigit : patterns::kDigits);
    } else if (type_of(step) == "ByteLevel" && &step == &steps.back()) {
      if (is_true(step, "add_prefix_space")) refuse("add_prefix_space");
      if (member(step, "use_regex") != false) stages.push_back(patterns::kGpt2);
      return stages;
    } else {
      refuse("the pre-tokenizer " + quote(type_of(step)));
    }
  }
  refuse("BPE without the ByteLevel pre-tokenizer");
}

bool read_normalizer(const Json& part) {
  const auto steps = steps_of(part, "normalizers");
  for (const Json& step : steps) {
    if (type_of(step) != "NFC") refuse("the normalizer " + quote(type_of(step)));
  }
  return !steps.empty();
}

Token token_id(const Json& id) {
  if (!id.is_number_unsigned() || id.get<uint64_t>() >= kMaxTokens) {
    fail("the tokenizer has a token id that is not a whole number below {}", kMaxTokens);
  }
  return id.get<Token>();
}

std::optional<Token> read_leading_token(const Json& part) {
  for (const Json& step : steps_of(part, "processors")) {
    if (type_of(step) != "TemplateProcessing") continue;
    const Json& first = member(step.at("single").at(0), "SpecialToken");
    if (first.is_null()) continue;
    return token_id(step.at("special_tokens").at(string_of(first.at("id"))).at("ids").at(0));
  }
  return std::nullopt;
}

TokenEntry& entry_at(Vocabulary& vocabulary, Token id) {
  if (id >= std::ssize(vocabulary.tokens)) vocabulary.tokens.resize(id + 1);
  return vocabulary.tokens[id];
}

void read_model(const Json& model, Vocabulary& vocabulary) {
  if (model.contains("type") && type_of(model) != "BPE") {
    refuse("the algorithm " + quote(type_of(model)));
  }
  if (is_true(model, "byte_fallback")) refuse("SentencePiece's byte fallback");
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    const Json& value = member(model, affix);
    if (!value.is_null() && !string_of(value).empty()) refuse(affix);
  }
  vocabulary.whole_words = is_true(model, "ignore_merges");
  for (const auto& [spelling, id] : model.at("vocab").get_ref<const Json::object_t&>()) {
    entry_at(vocabulary, token_id(id)) = {spelling, TokenKind::kNormal};
  }
  for (const Json& merge : model.at("merges").get_ref<const Json::array_t&>()) {
    vocabulary.merges.push_back(merge.is_string()
                                    ? split_merge(string_of(merge))
                                    : std::pair(string_of(merge.at(0)), string_of(merge.at(1))));
  }
}

TokenEntry read_added(const Json& token) {
  const std::string& spelling = string_of(token.at("content"));
  for (const char* flag : {"lstrip", "rstrip", "single_word"}) {
    if (is_true(token, flag)) refuse(fmt::format("{} on the token {}", flag, quote(spelling)));
  }
  return {spelling, is_true(token, "special") ? TokenKind::kControl : TokenKind::kAdded};
}

Vocabulary read_tokenizer(const Json& file) {
  Vocabulary vocabulary;
  read_model(file.at("model"), vocabulary);
  vocabulary.split_patterns = read_pre_tokenizer(member(file, "pre_tokenizer"));
  vocabulary.nfc = read_normalizer(member(file, "normalizer"));
  vocabulary.leading_token = read_leading_token(member(file, "post_processor"));
  for (const Json& token : member(file, "added_tokens")) {
    entry_at(vocabulary, token_id(token.at("id"))) = read_added(token);
  }
  return vocabulary;
}

// Some models list a few of their added tokens only here.
void add_from_config(const Json& config, Vocabulary& vocabulary) {
  const Json& tokens = member(config, "added_tokens_decoder");
  if (tokens.is_null()) return;
  for (const auto& [key, token] : tokens.get_ref<const Json::object_t&>()) {
    check_nesting(key, "a token id in tokenizer_config.json");
    TokenEntry& entry = entry_at(vocabulary, token_id(Json::parse(key, nullptr, false)));
    if (entry.kind == TokenKind::kUnused || entry.kind == TokenKind::kNormal) {
      entry = read_added(token);
    }
  }
}

}  // namespace

Vocabulary vocabulary_from_json(std::string_view tokenizer, std::string_view config) {
  std::string_view file_name = "tokenizer.json";
  try {
    check_nesting(tokenizer, file_name);
    Vocabulary vocabulary = read_tokenizer(Json::parse(tokenizer));
    file_name = "tokenizer_config.json";
    check_nesting(config, file_name);
    add_from_config(Json::parse(config), vocabulary);
    return vocabulary;
  } catch (const Json::parse_error& error) {
    fail("{} is not valid JSON at byte {}", file_name, error.byte);
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    fail("{} is malformed: {}", file_name, quote(message.substr(message.find(' ') + 1)));
  }
}

}  // namespace lockstep
