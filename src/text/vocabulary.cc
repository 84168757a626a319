#include "text/vocabulary.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/log.h"
#include "formats/model_file.h"
#include "text/splitter.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

// Bounds the work of looking for an added token at each byte of a text.
constexpr size_t kMaxAddedBytes = 256;

// The byte for each code point of the printable alphabet, or -1. A byte that prints keeps its code,
// and the 68 others follow from U+0100.
constexpr auto kAlphabet = [] {
  std::array<int16_t, 256 + 68> bytes{};
  bytes.fill(-1);
  int next = 256;
  for (int16_t byte = 0; byte < 256; ++byte) {
    const bool prints = (byte >= 33 && byte <= 126) || (byte >= 161 && byte != 173);
    bytes[prints ? byte : next++] = byte;
  }
  return bytes;
}();

std::string from_alphabet(std::string_view spelling) {
  std::string bytes;
  for (size_t i = 0; i < spelling.size(); ++i) {
    size_t code = static_cast<uint8_t>(spelling[i]);
    if (code >= 0x80) {
      const bool pair = code >= 0xC2 && code < 0xE0 && i + 1 < spelling.size();
      code = pair ? (code & 0x1F) << 6 | (spelling[++i] & 0x3F) : kAlphabet.size();
    }
    if (code >= kAlphabet.size() || kAlphabet[code] < 0) {
      fail("the tokenizer is not byte-level BPE: it has the token {}", quote(spelling));
    }
    bytes += static_cast<char>(kAlphabet[code]);
  }
  return bytes;
}

void check_added(std::string_view spelling) {
  require_utf8(spelling, "an added token of the tokenizer");
  if (spelling.size() > kMaxAddedBytes) {
    fail("the added token {} is longer than {} bytes", quote(spelling), kMaxAddedBytes);
  }
}

Vocabulary read_spelled(const Checkpoint& checkpoint) {
  if (const auto json = checkpoint.companion("tokenizer.json")) {
    return vocabulary_from_json(*json,
                                checkpoint.companion("tokenizer_config.json").value_or("{}"));
  }
  if (checkpoint.metadata().has("tokenizer.ggml.model")) {
    return vocabulary_from_gguf(checkpoint.metadata());
  }
  if (checkpoint.companion("tokenizer.model")) {
    fail(
        "the model's tokenizer is SentencePiece (tokenizer.model); only byte-level BPE is "
        "supported");
  }
  fail("the model has no tokenizer: neither tokenizer.json nor the key tokenizer.ggml.model");
}

// What a GGUF file leaves to the name of its pre-tokenizer.
Vocabulary rules_named(std::string_view name) {
  if (name == "qwen35") return {.split_patterns = {patterns::kQwen35}, .nfc = true};
  if (name == "qwen2" || name == "deepseek-r1-qwen") {
    return {.split_patterns = {patterns::kQwen2}, .nfc = true};
  }
  if (name == "llama-bpe" || name == "llama3") {
    return {.split_patterns = {patterns::kLlama3}, .whole_words = true};
  }
  if (name == "smollm") return {.split_patterns = {patterns::kDigit, patterns::kGpt2}};
  if (name == "gpt-2") return {.split_patterns = {patterns::kGpt2}};
  fail(
      "the pre-tokenizer {} is not supported; these are: qwen35, qwen2, deepseek-r1-qwen, "
      "llama-bpe, smollm, gpt-2",
      quote(name));
}

std::string name_of_rules(const Vocabulary& vocabulary) {
  for (const char* name : {"qwen35", "qwen2", "llama-bpe", "smollm", "gpt-2"}) {
    const Vocabulary rules = rules_named(name);
    if (rules.split_patterns != vocabulary.split_patterns) continue;
    if (rules.nfc != vocabulary.nfc || rules.whole_words != vocabulary.whole_words) {
      log::warning("GGUF cannot state this tokenizer's {}, so some texts will get other tokens",
                   rules.nfc != vocabulary.nfc ? "normalizer" : "ignore_merges");
    }
    return name;
  }
  fail("GGUF has no name for the pre-tokenizer of tokenizer.json; an HFQM file can hold it");
}

// The values of tokenizer.ggml.token_type.
enum : int64_t { kNormal = 1, kUnknown = 2, kControl = 3, kUserDefined = 4, kUnused = 5 };

std::string padding_spelling(size_t id) { return fmt::format("[PAD{}]", id); }

TokenKind gguf_kind(int64_t type, std::string_view spelling, size_t id) {
  if (type == kUnknown || type == kControl) return TokenKind::kControl;
  if (type == kUnused) return TokenKind::kUnused;
  if (type != kUserDefined) return TokenKind::kNormal;
  // Older converters call their padding user-defined.
  return spelling == padding_spelling(id) ? TokenKind::kUnused : TokenKind::kAdded;
}

}  // namespace

std::pair<std::string, std::string> split_merge(std::string_view merge) {
  const size_t space = merge.find(' ');
  if (space == std::string_view::npos) {
    fail("the tokenizer's merge {} is not two tokens", quote(merge));
  }
  return {std::string(merge.substr(0, space)), std::string(merge.substr(space + 1))};
}

Vocabulary vocabulary_from_gguf(const Metadata& metadata) {
  if (const std::string model = metadata.string("tokenizer.ggml.model"); model != "gpt2") {
    fail("the model's tokenizer is {}; only byte-level BPE (\"gpt2\") is supported",
         model == "llama" ? "SentencePiece" : quote(model));
  }
  Vocabulary vocabulary = rules_named(metadata.string("tokenizer.ggml.pre"));
  const auto& spellings = metadata.strings("tokenizer.ggml.tokens");
  const auto& types = metadata.integers("tokenizer.ggml.token_type");
  if (types.size() != spellings.size()) {
    fail("the tokenizer has {} tokens but {} token types", spellings.size(), types.size());
  }
  vocabulary.tokens.reserve(spellings.size());
  for (size_t id = 0; id < spellings.size(); ++id) {
    const TokenKind kind = gguf_kind(types[id], spellings[id], id);
    vocabulary.tokens.push_back({kind == TokenKind::kUnused ? "" : spellings[id], kind});
  }
  const auto& merges = metadata.strings("tokenizer.ggml.merges");
  vocabulary.merges.reserve(merges.size());
  for (const std::string& merge : merges) vocabulary.merges.push_back(split_merge(merge));

  // Llama 3 always wants BOS, and its early files do not say so.
  const bool is_llama3 = vocabulary.split_patterns.front() == patterns::kLlama3;
  if (metadata.integer("tokenizer.ggml.add_bos_token", is_llama3) != 0) {
    vocabulary.leading_token = static_cast<Token>(
        std::clamp<int64_t>(metadata.integer("tokenizer.ggml.bos_token_id"), -1, INT32_MAX));
  }
  return vocabulary;
}

void vocabulary_to_gguf(const Vocabulary& spelled, int64_t rows, Metadata& keys) {
  if (std::ssize(spelled.tokens) > rows) {
    fail("the tokenizer has {} tokens, but the model's embedding has {} rows",
         spelled.tokens.size(), rows);
  }
  std::vector<std::string> spellings(rows);
  std::vector<int64_t> types(rows, kUnused);
  for (size_t id = 0; id < spellings.size(); ++id) {
    if (id >= spelled.tokens.size() || spelled.tokens[id].kind == TokenKind::kUnused) {
      spellings[id] = padding_spelling(id);
      continue;
    }
    const auto& [bytes, kind] = spelled.tokens[id];
    spellings[id] = bytes;
    types[id] = kind == TokenKind::kNormal  ? kNormal
                : kind == TokenKind::kAdded ? kUserDefined
                                            : kControl;
  }
  std::vector<std::string> merges;
  merges.reserve(spelled.merges.size());
  for (const auto& [left, right] : spelled.merges) {
    merges.push_back(fmt::format("{} {}", left, right));
  }
  keys.set("tokenizer.ggml.model", std::string("gpt2"));
  keys.set("tokenizer.ggml.pre", name_of_rules(spelled));
  keys.set("tokenizer.ggml.tokens", std::move(spellings));
  keys.set("tokenizer.ggml.token_type", std::move(types));
  keys.set("tokenizer.ggml.merges", std::move(merges));
  keys.set("tokenizer.ggml.add_bos_token", int64_t{spelled.leading_token.has_value()});
  if (const auto bos = spelled.leading_token)
    keys.set("tokenizer.ggml.bos_token_id", int64_t{*bos});
}

Vocabulary read_vocabulary(const Checkpoint& checkpoint) {
  Vocabulary vocabulary = read_spelled(checkpoint);
  auto& tokens = vocabulary.tokens;
  while (!tokens.empty() && tokens.back().kind == TokenKind::kUnused) tokens.pop_back();
  if (tokens.empty()) fail("the tokenizer has no tokens");
  for (TokenEntry& token : tokens) {
    if (token.kind == TokenKind::kNormal) {
      token.bytes = from_alphabet(token.bytes);
    } else {
      check_added(token.bytes);
    }
  }
  for (auto& [left, right] : vocabulary.merges) {
    left = from_alphabet(left);
    right = from_alphabet(right);
  }
  if (const auto bos = vocabulary.leading_token; bos && (*bos < 0 || *bos >= std::ssize(tokens))) {
    fail("the tokenizer's BOS token is not one of its {} tokens", tokens.size());
  }
  return vocabulary;
}

}  // namespace lockstep
