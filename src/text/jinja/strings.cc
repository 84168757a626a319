#include "text/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "text/jinja/limits.h"
#include "text/jinja/print.h"

namespace lockstep::jinja {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

bool continues(char byte) { return (byte & 0xC0) == 0x80; }

bool is_line_break(char32_t code) {
  return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 ||
         code == 0x2028 || code == 0x2029;
}

// The offset of the first character from `offset` on that `matches` does not accept.
template <class Matches>
size_t skip_while(std::string_view text, size_t offset, Matches matches) {
  const size_t start = offset;
  while (offset < text.size()) {
    const Character character = character_at(text, offset);
    if (!matches(character.code)) break;
    offset += character.size;
  }
  spend_search(offset - start);
  return offset;
}

}  // namespace

Character character_at(std::string_view text, size_t offset) {
  size_t size = 1;
  while (offset + size < text.size() && continues(text[offset + size])) ++size;
  const auto* bytes = reinterpret_cast<const utf8proc_uint8_t*>(text.data() + offset);
  if (size == 1 && bytes[0] < 0x80) return {bytes[0], 1};
  utf8proc_int32_t code = 0;
  const auto length = static_cast<utf8proc_ssize_t>(size);
  const bool valid = utf8proc_iterate(bytes, length, &code) == length;
  return {valid ? static_cast<char32_t>(code) : U'\uFFFD', size};
}

size_t previous_character(std::string_view text, size_t offset) {
  --offset;
  while (offset > 0 && continues(text[offset])) --offset;
  return offset;
}

size_t count_characters(std::string_view text) {
  spend_search(text.size());
  if (text.empty()) return 0;
  return text.size() - std::count_if(text.begin() + 1, text.end(), continues);
}

size_t skip_characters(std::string_view text, size_t count) {
  return skip_while(text, 0, [&](char32_t) { return count-- > 0; });
}

std::string encode(char32_t code) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto size = utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data());
  return {bytes.begin(), bytes.begin() + size};
}

bool is_space(char32_t code) {
  if (code < 0x80) return (code >= '\t' && code <= '\r') || (code >= 0x1C && code <= ' ');
  return is_line_break(code) ||
         utf8proc_category(static_cast<utf8proc_int32_t>(code)) == UTF8PROC_CATEGORY_ZS;
}

size_t search(std::string_view text, std::string_view part, size_t from) {
  const auto* found = static_cast<const char*>(
      memmem(text.data() + from, text.size() - from, part.data(), part.size()));
  spend_search((found ? found - text.data() + part.size() : text.size()) - from);
  return found ? found - text.data() : kNotFound;
}

Text strip(const Text& text, Side side, const std::optional<Text>& characters) {
  const auto unwanted = [&](char32_t code) {
    return characters ? search(characters->view(), encode(code)) != kNotFound : is_space(code);
  };
  const std::string_view bytes = text.view();
  const size_t begin = side == Side::kRight ? 0 : skip_while(bytes, 0, unwanted);
  size_t end = bytes.size();
  while (side != Side::kLeft && end > begin) {
    const size_t last = previous_character(bytes, end);
    spend_search(end - last);
    if (!unwanted(character_at(bytes, last).code)) break;
    end = last;
  }
  return text.slice(begin, end);
}

List split(const Text& text, std::string_view separator, int64_t limit) {
  if (separator.empty()) fail("the separator is empty");
  List parts;
  size_t begin = 0;
  for (; limit != 0; --limit) {
    const size_t end = search(text.view(), separator, begin);
    if (end == kNotFound) break;
    parts.append(text.slice(begin, end));
    begin = end + separator.size();
  }
  parts.append(text.slice(begin, text.size()));
  return parts;
}

List split_at_spaces(const Text& text, int64_t limit) {
  List parts;
  const std::string_view bytes = text.view();
  for (size_t begin = skip_while(bytes, 0, is_space); begin < bytes.size(); --limit) {
    const size_t end =
        skip_while(bytes, begin, [&](char32_t code) { return limit == 0 || !is_space(code); });
    parts.append(text.slice(begin, end));
    begin = skip_while(bytes, end, is_space);
  }
  return parts;
}

List split_lines(const Text& text) {
  List lines;
  const std::string_view bytes = text.view();
  for (size_t begin = 0; begin < bytes.size();) {
    const size_t end = skip_while(bytes, begin, [](char32_t code) { return !is_line_break(code); });
    lines.append(text.slice(begin, end));
    if (end == bytes.size()) break;
    begin = end + (bytes.substr(end, 2) == "\r\n" ? 2 : character_at(bytes, end).size);
  }
  return lines;
}

Text replace(const Text& text, const Text& old_part, const Text& new_part, int64_t limit) {
  Text result;
  size_t copied = 0;
  for (size_t from = 0; limit != 0; --limit) {
    const size_t found = search(text.view(), old_part.view(), from);
    if (found == kNotFound) break;
    result.append(text.slice(copied, found));
    result.append(new_part);
    copied = found + old_part.size();
    if (copied == text.size()) break;
    from = old_part.empty() ? copied + character_at(text.view(), copied).size : copied;
  }
  result.append(text.slice(copied, text.size()));
  return result;
}

Text join(const List& items, const Text& separator) {
  Text result;
  spend_steps(items.size());
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) result.append(separator);
    result.append(to_text(items[i]));
  }
  return result;
}

Text change_case(const Text& text, Case wanted) {
  Text result;
  spend_steps(text.size());
  bool upper = wanted != Case::kLower;
  for (size_t offset = 0; offset < text.size();) {
    const Character character = character_at(text.view(), offset);
    const auto code = static_cast<utf8proc_int32_t>(character.code);
    const bool has_case = utf8proc_isupper(code) != 0 || utf8proc_islower(code) != 0;
    const bool keep = character.code == U'ß';
    result.append(encode(keep    ? code
                         : upper ? utf8proc_toupper(code)
                                 : utf8proc_tolower(code)),
                  text.origin_at(offset));
    upper = wanted == Case::kUpper || (wanted == Case::kTitle && !has_case);
    offset += character.size;
  }
  return result;
}

}  // namespace lockstep::jinja
