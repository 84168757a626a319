// Python's operations on strings, which count in code points.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "text/jinja/value.h"

namespace lockstep::jinja {

struct Character {
  char32_t code;  // U+FFFD where the bytes are not UTF-8.
  size_t size;
};

// A character is one byte and the continuation bytes after it.
Character character_at(std::string_view text, size_t offset);
size_t previous_character(std::string_view text, size_t offset);
size_t count_characters(std::string_view text);
// The offset `count` characters into the text, or its end.
size_t skip_characters(std::string_view text, size_t count);
std::string encode(char32_t code);
bool is_space(char32_t code);

// Like std::string_view::find, but never quadratic.
size_t search(std::string_view text, std::string_view part, size_t from = 0);

enum class Side { kLeft, kRight, kBoth };
// Without `characters` it strips white space.
Text strip(const Text& text, Side side, const std::optional<Text>& characters = {});

// A negative `limit` is no limit.
List split(const Text& text, std::string_view separator, int64_t limit);
List split_at_spaces(const Text& text, int64_t limit);
List split_lines(const Text& text);
Text replace(const Text& text, const Text& old_part, const Text& new_part, int64_t limit);
Text join(const List& items, const Text& separator);

// Each character maps to one character, so `ß` stays as it is.
enum class Case { kLower, kUpper, kCapitalized, kTitle };
Text change_case(const Text& text, Case wanted);

}  // namespace lockstep::jinja
