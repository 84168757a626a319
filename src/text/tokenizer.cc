#include "text/tokenizer.h"

#include <algorithm>
#include <array>
#include <deque>

#include "base/error.h"
#include "text/bpe.h"
#include "text/splitter.h"
#include "text/stretch_cache.h"
#include "text/utf8.h"
#include "text/vocabulary.h"

namespace lockstep {
namespace {

// Far more than any context holds. Positions within a word stay in 32 bits even after NFC.
constexpr size_t kMaxTextBytes = size_t{1} << 26;
// Room for some thirty conversations of 100,000 tokens.
constexpr size_t kStretchCacheBytes = size_t{32} << 20;
constexpr size_t kMinStretchBytes = 128;

// The added tokens, sorted so that those with a common start are neighbours.
class AddedTokens {
 public:
  struct Entry {
    std::string_view spelling;
    Token token;
    bool control;
  };

  explicit AddedTokens(std::span<const TokenEntry> tokens) {
    for (Token id = 0; id < std::ssize(tokens); ++id) {
      const auto& [bytes, kind] = tokens[id];
      if (kind == TokenKind::kNormal || bytes.empty()) continue;
      entries_.push_back({bytes, id, kind == TokenKind::kControl});
      starts_[static_cast<uint8_t>(bytes[0])] = true;
    }
    std::ranges::sort(entries_, {}, [](const Entry& e) { return std::pair(e.spelling, e.token); });
    const auto repeats = std::ranges::unique(entries_, {}, &Entry::spelling);
    entries_.erase(repeats.begin(), repeats.end());
  }

  // The longest that counts at text[at], or null.
  const Entry* match(std::string_view text, size_t at,
                     const Tokenizer::ControlFilter& is_token) const {
    if (!starts_[static_cast<uint8_t>(text[at])]) return nullptr;
    const Entry* longest = nullptr;
    std::span<const Entry> rest = entries_;
    for (size_t i = 0; at + i < text.size() && !rest.empty(); ++i) {
      rest = std::ranges::equal_range(
          rest, static_cast<uint8_t>(text[at + i]), {},
          [i](const Entry& entry) { return static_cast<uint8_t>(entry.spelling[i]); });
      if (rest.empty() || rest.front().spelling.size() > i + 1) continue;
      if (!rest.front().control || is_token(at, at + i + 1)) longest = &rest.front();
      rest = rest.subspan(1);
    }
    return longest;
  }

  std::optional<Token> find(std::string_view spelling) const {
    const auto found = std::ranges::lower_bound(entries_, spelling, {}, &Entry::spelling);
    if (found == entries_.end() || found->spelling != spelling) return std::nullopt;
    return found->token;
  }

 private:
  std::vector<Entry> entries_;
  std::array<bool, 256> starts_{};
};

// What lasts while one text is encoded.
struct Scratch {
  std::optional<std::string_view> scope;
  Bpe::Memo memo;
  std::deque<std::string> composed;  // the stretches that NFC changed, which `memo` points into
};

// Where a token that starts at text[at] ends. Its bytes may differ from the text's, but NFC neither
// makes nor removes a space or a newline, so each of those brings the two back into step.
size_t advance_over(std::string_view bytes, std::string_view text, size_t at) {
  if (text.substr(at).starts_with(bytes)) return at + bytes.size();
  const auto is_gap = [](char byte) { return byte == ' ' || byte == '\n'; };
  for (const char byte : bytes) {
    if (is_gap(byte)) at = std::min(text.find(byte, at), text.size());
    if (at < text.size() && is_gap(byte) == is_gap(text[at])) ++at;
  }
  return at;
}

}  // namespace

struct Tokenizer::Parts {
  explicit Parts(Vocabulary vocabulary)
      : added(vocabulary.tokens),
        splitter(vocabulary.split_patterns),
        bpe(vocabulary),
        tokens(std::move(vocabulary.tokens)),
        nfc(vocabulary.nfc),
        leading_token(vocabulary.leading_token) {}

  void merge_words(std::string_view text, Scratch& scratch, std::vector<Token>& out) const {
    std::string_view normal = text;
    if (nfc) {
      std::string composed = to_nfc(text);
      if (composed != text) normal = scratch.composed.emplace_back(std::move(composed));
    }
    bpe.encode(splitter.split(normal), scratch.memo, out);
  }

  // The text holds no added token, and starts where `out` ends.
  void encode_plain(std::string_view text, Scratch& scratch, Encoding& out) const {
    const size_t first = out.tokens.size();
    const bool cached = scratch.scope && text.size() >= kMinStretchBytes;
    if (!cached || !stretches.recall(*scratch.scope, text, out.tokens)) {
      merge_words(text, scratch, out.tokens);
      if (cached) stretches.keep(*scratch.scope, text, std::span(out.tokens).subspan(first));
    }
    const size_t start = out.ends.empty() ? 0 : out.ends.back();
    size_t at = 0;
    for (const Token token : std::span(out.tokens).subspan(first)) {
      at = advance_over(tokens[token].bytes, text, at);
      out.ends.push_back(static_cast<uint32_t>(start + at));
    }
  }

  AddedTokens added;
  Splitter splitter;
  Bpe bpe;
  std::vector<TokenEntry> tokens;  // `added` and `bpe` point into its elements
  bool nfc;
  std::optional<Token> leading_token;
  mutable StretchCache stretches{kStretchCacheBytes};
};

Tokenizer::Tokenizer(const Checkpoint& checkpoint)
    : parts_(std::make_unique<Parts>(read_vocabulary(checkpoint))) {}

Tokenizer::~Tokenizer() = default;

std::vector<Token> Tokenizer::encode(std::string_view text, Controls controls) const {
  return encode(text, [controls](size_t, size_t) { return controls == Controls::kAsTokens; })
      .tokens;
}

Encoding Tokenizer::encode(std::string_view text, const ControlFilter& is_token,
                           std::optional<std::string_view> scope) const {
  if (text.size() > kMaxTextBytes) {
    fail("the text has {} bytes, and the tokenizer takes at most {}", text.size(), kMaxTextBytes);
  }
  require_utf8(text, "the text");
  Encoding out;
  Scratch scratch = {scope, Bpe::Memo(text.size())};
  size_t plain = 0;
  for (size_t at = 0; at < text.size();) {
    const AddedTokens::Entry* added = parts_->added.match(text, at, is_token);
    if (added == nullptr) {
      ++at;
      continue;
    }
    parts_->encode_plain(text.substr(plain, at - plain), scratch, out);
    plain = at += added->spelling.size();
    out.tokens.push_back(added->token);
    out.ends.push_back(static_cast<uint32_t>(at));
  }
  parts_->encode_plain(text.substr(plain), scratch, out);
  return out;
}

std::string Tokenizer::decode(std::span<const Token> tokens) const {
  Utf8Decoder decoder;
  std::string text;
  for (const Token token : tokens) text += decoder.push(bytes(token));
  return text + decoder.finish();
}

int Tokenizer::size() const { return static_cast<int>(parts_->tokens.size()); }

std::string_view Tokenizer::bytes(Token token) const {
  if (token < 0 || token >= size()) return {};
  return parts_->tokens[token].bytes;
}

bool Tokenizer::is_control(Token token) const {
  return token >= 0 && token < size() && parts_->tokens[token].kind == TokenKind::kControl;
}

std::optional<Token> Tokenizer::find_added(std::string_view spelling) const {
  return parts_->added.find(spelling);
}

std::optional<Token> Tokenizer::leading_token() const { return parts_->leading_token; }

}  // namespace lockstep
