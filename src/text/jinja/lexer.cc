#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "base/log.h"
#include "text/jinja/limits.h"
#include "text/jinja/strings.h"

namespace lockstep::jinja {
namespace {

using enum Token::Kind;

constexpr size_t kNotFound = std::string_view::npos;

bool is_digit(char byte) { return byte >= '0' && byte <= '9'; }

bool is_in_name(char byte) {
  return is_digit(byte) || byte == '_' || ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z');
}

// Without a byte-order mark, with "\n" for every line end, and without the last of them.
std::string normalize(std::string_view source) {
  if (source.starts_with("\xEF\xBB\xBF")) source.remove_prefix(3);
  std::string text;
  for (size_t i = 0; i < source.size(); ++i) {
    if (source.substr(i, 2) != "\r\n") text += source[i] == '\r' ? '\n' : source[i];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

// The size of the text without the white space at its end.
size_t size_without_spaces(std::string_view text) { return strip(Text(text), Side::kRight).size(); }

class Lexer {
 public:
  Lexer(std::string_view source, int& line) : source_(normalize(source)), line_(line) {}

  std::vector<Token> run() {
    while (read_text()) {
      const char kind = peek(1);
      advance(peek(2) == '-' || peek(2) == '+' ? 3 : 2);
      if (kind == '#') {
        skip_comment();
      } else {
        read_tag(kind == '%');
      }
    }
    emit(kEnd, "");
    return std::move(tokens_);
  }

 private:
  std::string_view rest() const { return std::string_view(source_).substr(position_); }
  char peek(size_t ahead = 0) const { return ahead < rest().size() ? rest()[ahead] : '\0'; }
  void emit(Token::Kind kind, std::string_view text) {
    tokens_.push_back({kind, std::string(text), line_});
  }

  void advance(size_t bytes) {
    const std::string_view passed = rest().substr(0, bytes);
    line_ += static_cast<int>(std::count(passed.begin(), passed.end(), '\n'));
    position_ += passed.size();
  }

  void take(Token::Kind kind, size_t bytes) {
    emit(kind, rest().substr(0, bytes));
    advance(bytes);
  }

  void skip_spaces() {
    while (!rest().empty() && is_space(character_at(rest(), 0).code)) {
      advance(character_at(rest(), 0).size);
    }
  }

  // Reads up to the next tag, and says whether there is one.
  bool read_text() {
    size_t end = rest().find('{');
    while (end != kNotFound && std::string_view("{%#").find(peek(end + 1)) == kNotFound) {
      end = rest().find('{', end + 1);
    }
    std::string_view text = rest().substr(0, end);
    if (end != kNotFound && peek(end + 2) == '-') {
      text = text.substr(0, size_without_spaces(text));
    } else if (end != kNotFound && peek(end + 2) != '+' && peek(end + 1) != '{') {
      text = without_indentation(text);
    }
    if (!text.empty()) emit(kText, text);
    advance(end);
    return end != kNotFound;
  }

  // lstrip_blocks: white space between the start of a line and a tag is dropped.
  std::string_view without_indentation(std::string_view text) const {
    const size_t line_start = text.rfind('\n') + 1;
    const bool starts_line = line_start > 0 || position_ == 0 || source_[position_ - 1] == '\n';
    const bool blank = size_without_spaces(text.substr(line_start)) == 0;
    return starts_line && blank ? text.substr(0, line_start) : text;
  }

  // `sign` stands before the closing delimiter. trim_blocks drops the line end after a block.
  void skip_after_tag(char sign, bool is_block) {
    if (sign == '-') {
      skip_spaces();
    } else if (is_block && sign != '+' && peek() == '\n') {
      advance(1);
    }
  }

  void skip_comment() {
    const size_t end = rest().find("#}");
    if (end == kNotFound) fail("a comment is not closed");
    const char sign = end > 0 ? peek(end - 1) : '\0';
    advance(end + 2);
    skip_after_tag(sign, true);
  }

  void read_tag(bool is_block) {
    const std::string_view closer = is_block ? "%}" : "}}";
    emit(is_block ? kOpenTag : kOpenPrint, is_block ? "{%" : "{{");
    for (int braces = 0;;) {
      skip_spaces();
      if (rest().empty()) fail("'{}' is missing", closer);
      const char sign = peek();
      const size_t signs = sign == '-' || (is_block && sign == '+') ? 1 : 0;
      if (braces <= 0 && rest().substr(signs, 2) == closer) {
        emit(is_block ? kCloseTag : kClosePrint, closer);
        advance(signs + 2);
        skip_after_tag(sign, is_block);
        return;
      }
      braces += sign == '{' ? 1 : sign == '}' ? -1 : 0;
      read_token();
    }
  }

  void read_token() {
    if (peek() == '"' || peek() == '\'') {
      read_string();
    } else if (is_digit(peek())) {
      read_number();
    } else if (is_in_name(peek())) {
      size_t size = 0;
      while (is_in_name(peek(size))) ++size;
      if (size > kMaxNameBytes) fail("a name is longer than {} bytes", kMaxNameBytes);
      take(kName, size);
    } else {
      read_symbol();
    }
  }

  void read_symbol() {
    for (const std::string_view pair : {"//", "**", "==", "!=", "<=", ">="}) {
      if (rest().starts_with(pair)) return take(kSymbol, 2);
    }
    if (std::string_view("+-*/%~[](){}<>=.:|,").find(peek()) == kNotFound) {
      fail("unexpected character '{}'", log::printable(encode(character_at(rest(), 0).code)));
    }
    take(kSymbol, 1);
  }

  size_t after_digits(size_t end) const {
    while (is_digit(peek(end)) || (peek(end) == '_' && is_digit(peek(end + 1)))) ++end;
    return end;
  }

  void read_number() {
    const size_t whole = after_digits(0);
    size_t end = whole;
    if (source_[position_ - 1] != '.') {  // In `rows.0.1` there is no fraction.
      if (peek(end) == '.' && is_digit(peek(end + 1))) end = after_digits(end + 1);
      const size_t exponent = end + (peek(end + 1) == '-' || peek(end + 1) == '+' ? 2 : 1);
      if ((peek(end) | 0x20) == 'e' && is_digit(peek(exponent))) end = after_digits(exponent);
    }
    take(end == whole ? kInteger : kFloat, end);
    std::erase(tokens_.back().text, '_');
  }

  void read_string() {
    const char quote = peek();
    const int first_line = line_;
    std::string text;
    advance(1);
    while (peek() != quote) {
      if (rest().empty()) {
        line_ = first_line;
        fail("a string is not closed");
      }
      const char byte = peek();
      advance(1);
      text += byte == '\\' ? read_escape() : std::string(1, byte);
    }
    advance(1);
    tokens_.push_back({kString, std::move(text), first_line});
  }

  // What follows a backslash. As in Python, an unknown escape keeps its backslash.
  std::string read_escape() {
    const char letter = peek();
    if (letter >= '0' && letter <= '7') return read_code(8, 1, 3);
    const size_t known = std::string_view("\\'\"abfnrtv\nxuU").find(letter);
    if (known == kNotFound) return "\\";
    advance(1);
    if (letter == '\n') return "";
    const size_t digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    return digits > 0 ? read_code(16, digits, digits)
                      : std::string(1, "\\'\"\a\b\f\n\r\t\v"[known]);
  }

  std::string read_code(int base, size_t min_digits, size_t max_digits) {
    const std::string_view digits = rest().substr(0, max_digits);
    uint32_t code = 0;
    const size_t size =
        std::from_chars(digits.data(), digits.data() + digits.size(), code, base).ptr -
        digits.data();
    if (size < min_digits || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) {
      fail("an escape in a string names no character");
    }
    advance(size);
    return encode(code);
  }

  const std::string source_;
  size_t position_ = 0;
  int& line_;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source, int& line) {
  return Lexer(source, line).run();
}

}  // namespace lockstep::jinja
