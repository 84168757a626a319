// What defines a tokenizer, in one form whichever file it came from.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/numbers.h"
#include "formats/checkpoint.h"

namespace lockstep {

enum class TokenKind : uint8_t {
  kUnused,
  kNormal,   // reached by merging
  kAdded,    // cut out of any text that spells it
  kControl,  // cut out on request
};

struct TokenEntry {
  std::string bytes;
  TokenKind kind = TokenKind::kUnused;
};

struct Vocabulary {
  std::vector<TokenEntry> tokens;                           // by id; the last is not unused
  std::vector<std::pair<std::string, std::string>> merges;  // bytes, in order of rank
  std::vector<std::string_view> split_patterns;             // from text/splitter.h
  bool nfc = false;
  bool whole_words = false;  // a word that is a token is taken without merging
  std::optional<Token> leading_token;
};

// Fails, naming the cause, unless the checkpoint has a byte-level BPE tokenizer.
Vocabulary read_vocabulary(const Checkpoint& checkpoint);

// The two readers behind it. They leave normal tokens and merges in the files' printable alphabet.
Vocabulary vocabulary_from_gguf(const Metadata& metadata);
Vocabulary vocabulary_from_json(std::string_view tokenizer, std::string_view config);

// Sets the keys that describe what vocabulary_from_json() gave, padded to `rows` tokens. Fails if
// GGUF has no name for its pre-tokenizer.
void vocabulary_to_gguf(const Vocabulary& spelled, int64_t rows, Metadata& keys);

// The two halves of "left right".
std::pair<std::string, std::string> split_merge(std::string_view merge);

}  // namespace lockstep
