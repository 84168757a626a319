#include "chat/tools/loose_json.h"

#include <charconv>
#include <cmath>
#include <cstdlib>
#include <optional>
#include <utility>

#include "chat/tools/place.h"

namespace lockstep {
namespace {

constexpr size_t kMaxWord = 512;
constexpr std::string_view kEscapeLetters = "\"\\bfnrt/'";
constexpr std::string_view kEscapedBytes = "\"\\\b\f\n\r\t/'";
constexpr std::string_view kReplacement = "\uFFFD";

bool is_digit(char byte) { return byte >= '0' && byte <= '9'; }

bool in_word(char byte) {
  return is_digit(byte) || (byte >= 'a' && byte <= 'z') || (byte >= 'A' && byte <= 'Z') ||
         byte == '_' || byte == '+' || byte == '-' || byte == '.';
}

// The digits are kept, since a double would round them.
std::optional<std::string> strict_number(std::string_view word) {
  std::string number = word.starts_with('-') ? "-" : "";
  if (word.starts_with('-') || word.starts_with('+')) word.remove_prefix(1);
  if (word.empty() || !(is_digit(word[0]) || word[0] == '.')) return std::nullopt;
  double value = 0;
  if (std::from_chars(word.begin(), word.end(), value).ptr != word.end()) return std::nullopt;
  // What overflows a double would make many a client's JSON reader fail.
  if (std::isinf(std::strtod(std::string(word).c_str(), nullptr))) return std::nullopt;

  while (word.size() > 1 && word[0] == '0' && is_digit(word[1])) word.remove_prefix(1);
  if (word[0] == '.') number += '0';
  for (size_t at = 0; at < word.size(); ++at) {
    if (word[at] != '.' || (at + 1 < word.size() && is_digit(word[at + 1]))) number += word[at];
  }
  return number;
}

std::optional<std::string> strict_word(std::string_view word) {
  if (word == "true" || word == "True") return "true";
  if (word == "false" || word == "False") return "false";
  if (word == "null" || word == "None") return "null";
  return strict_number(word);
}

std::string utf8_of(uint32_t point) {
  if (point < 0x80) return {static_cast<char>(point)};
  const int more = point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
  std::string bytes = {static_cast<char>((0xFF80U >> more) | (point >> (6 * more)))};
  for (int i = more - 1; i >= 0; --i) bytes += static_cast<char>(0x80 | ((point >> (6 * i)) & 63));
  return bytes;
}

}  // namespace

void append_escaped(std::string_view text, std::string& out) {
  for (const char byte : text) {
    if (static_cast<uint8_t>(byte) >= ' ' && byte != '"' && byte != '\\') {
      out += byte;
    } else if (const size_t index = kEscapedBytes.find(byte); index != std::string_view::npos) {
      out += {'\\', kEscapeLetters[index]};
    } else {
      out += {'\\', 'u', '0', '0', byte < 16 ? '0' : '1', "0123456789abcdef"[byte % 16]};
    }
  }
}

std::string json_string(std::string_view text) {
  std::string out = "\"";
  append_escaped(text, out);
  return out += '"';
}

bool LooseJson::push(char byte) {
  if (state_ == State::kString) {
    push_string(byte);
    return true;
  }
  if (state_ == State::kWord) {
    if (in_word(byte)) return (string_ += byte).size() <= kMaxWord;
    if (!end_word()) return false;
  }
  if (is_blank(byte)) return true;
  if (state_ == State::kColon) {
    if (byte == ':') state_ = State::kValue;
    return byte == ':';
  }
  if (byte == ']' || byte == '}') return close_level(byte);
  if (state_ != State::kAfter) return begin_item(byte);
  if (byte != ',' || levels_.empty()) return false;
  state_ = levels_.back().closer == '}' ? State::kKey : State::kValue;
  return true;
}

bool LooseJson::finish(bool close) {
  if (state_ == State::kWord && !end_word()) return false;
  while (close && state_ == State::kAfter && !levels_.empty()) {
    repaired_ = true;
    close_level(levels_.back().closer);
  }
  return whole();
}

bool LooseJson::begin_item(char byte) {
  const bool quote = byte == '"' || byte == '\'';
  in_key_ = state_ == State::kKey;
  const bool opens = (byte == '[' || byte == '{') && !in_key_ && levels_.size() < kMaxDepth;
  if (!quote && !opens && !in_word(byte)) return false;
  if (!in_key_ && !levels_.empty()) {
    Level& level = levels_.back();
    if (!std::exchange(level.empty, false) && level.closer == ']') output_ += ',';
    level.value_at = output_.size();
  }
  if (opens) {
    output_ += byte;
    levels_.emplace_back().closer = byte == '[' ? ']' : '}';
    state_ = byte == '[' ? State::kValue : State::kKey;
  } else if (quote) {
    if (!in_key_) output_ += '"';
    repaired_ |= byte != '"';
    quote_ = byte;
    string_.clear();
    state_ = State::kString;
  } else {
    string_ = byte;
    state_ = State::kWord;
  }
  return true;
}

bool LooseJson::close_level(char byte) {
  if (levels_.empty() || byte != levels_.back().closer) return false;
  if (state_ == State::kValue && byte == '}') return false;
  repaired_ |= state_ != State::kAfter && !levels_.back().empty;
  levels_.pop_back();
  output_ += byte;
  end_value();
  return true;
}

void LooseJson::push_string(char byte) {
  if (!escape_.empty() && push_escape(byte)) return;
  if (byte == '\\') {
    escape_ = byte;
  } else if (byte != quote_) {
    repaired_ |= static_cast<uint8_t>(byte) < ' ';
    add_text({&byte, 1});
  } else {
    add_text("");
    if (in_key_) return end_key();
    output_ += '"';
    end_value();
  }
}

// False if the byte is no part of an escape, whose start is then plain text.
bool LooseJson::push_escape(char byte) {
  const size_t index = kEscapeLetters.find(byte);
  uint32_t unit = 0;
  if (escape_.size() == 1 && index != std::string_view::npos) {
    add_text(kEscapedBytes.substr(index, 1));
    escape_.clear();
  } else if (escape_.size() == 1 ? byte == 'u'
                                 : std::from_chars(&byte, &byte + 1, unit, 16).ptr != &byte) {
    escape_ += byte;
    if (escape_.size() < 6) return true;
    std::from_chars(escape_.data() + 2, escape_.data() + 6, unit, 16);
    escape_.clear();
    add_unit(unit);
  } else {
    repaired_ = true;
    add_text(std::exchange(escape_, {}));
    return false;
  }
  return true;
}

void LooseJson::add_unit(uint32_t unit) {
  if (unit < 0xD800 || unit >= 0xE000) {
    add_text(utf8_of(unit));
  } else if (unit < 0xDC00) {
    add_text("");
    high_surrogate_ = unit;
  } else if (const uint32_t high = std::exchange(high_surrogate_, 0); high != 0) {
    add_text(utf8_of(0x10000 + ((high - 0xD800) << 10) + (unit - 0xDC00)));
  } else {
    add_text(kReplacement);
  }
}

// Even an empty text ends the wait for a surrogate's other half.
void LooseJson::add_text(std::string_view text) {
  if (std::exchange(high_surrogate_, 0) != 0) add_text(kReplacement);
  string_ += text;
  if (!in_key_) append_escaped(text, output_);
}

bool LooseJson::end_word() {
  if (in_key_) {
    repaired_ = true;
    end_key();
    return true;
  }
  const std::optional<std::string> word = strict_word(string_);
  if (!word) return false;
  repaired_ |= *word != string_;
  output_ += *word;
  end_value();
  return true;
}

void LooseJson::end_key() {
  Level& level = levels_.back();
  if (!level.keys.insert(string_).second && drop_depth_ == 0) {
    drop_at_ = output_.size();
    drop_depth_ = levels_.size();
  }
  if (!level.empty) output_ += ',';
  output_ += json_string(string_);
  output_ += ':';
  level.key = string_;
  level.value_at = output_.size();
  state_ = State::kColon;
}

void LooseJson::end_value() {
  state_ = State::kAfter;
  if (drop_depth_ == 0) {
    if (on_value_ && !levels_.empty()) on_value_();
  } else if (drop_depth_ == levels_.size()) {
    output_.resize(drop_at_);
    drop_depth_ = 0;
  }
}

}  // namespace lockstep
