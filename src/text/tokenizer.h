// Byte-level BPE. Added tokens are cut out first; the text between them is normalised, split into
// words, and each word's bytes are merged.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/numbers.h"
#include "formats/checkpoint.h"

namespace lockstep {

// What the spelling of a control token, such as <|im_end|>, means in a text. Added tokens that are
// not control tokens, such as <think>, always count.
enum class Controls { kAsText, kAsTokens };

struct Encoding {
  std::vector<Token> tokens;
  // The byte of the text after each, ascending. Where NFC has changed the text, it may be off
  // until the next space, newline or added token.
  std::vector<uint32_t> ends;
};

// Any number of threads may use one Tokenizer at once.
class Tokenizer {
 public:
  // Says whether the control spelling in bytes [begin, end) of a text is that token.
  using ControlFilter = std::function<bool(size_t begin, size_t end)>;

  // Reads tokenizer.json, or else the GGUF keys. Fails, naming it, on any other kind of tokenizer.
  explicit Tokenizer(const Checkpoint& checkpoint);
  ~Tokenizer();

  // These fail unless the text is UTF-8. They do not add leading_token().
  std::vector<Token> encode(std::string_view text, Controls controls) const;
  // With a scope, it remembers long stretches of the text, to be quicker when they come again in
  // that scope.
  Encoding encode(std::string_view text, const ControlFilter& is_token,
                  std::optional<std::string_view> scope = {}) const;

  // Always valid UTF-8. To decode a stream, give each token's bytes() to a Utf8Decoder.
  std::string decode(std::span<const Token> tokens) const;

  // The number of tokens. A model may have more logits, as padding.
  int size() const;
  // What a token stands for, which may be part of a character. Empty for an id that is no token.
  std::string_view bytes(Token token) const;
  bool is_control(Token token) const;
  // The added token, control or not, that has this spelling.
  std::optional<Token> find_added(std::string_view spelling) const;
  // The token that the model wants before a raw text (BOS).
  std::optional<Token> leading_token() const;

 private:
  struct Parts;
  std::unique_ptr<const Parts> parts_;
};

}  // namespace lockstep
