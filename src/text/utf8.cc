#include "text/utf8.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "base/error.h"

namespace lockstep {
namespace {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

bool is_ascii(char byte) { return static_cast<uint8_t>(byte) < 0x80; }

struct Character {
  enum State { kWhole, kUnfinished, kInvalid };
  State state;
  size_t size;  // the bytes that were right so far, and at least one
};

// Follows Unicode's table 3-7, in which the first byte narrows the range of the second.
Character first_character(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return {Character::kWhole, 1};
  if (lead < 0xC2 || lead > 0xF4) return {Character::kInvalid, 1};
  const size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  for (size_t i = 1; i < size; ++i) {
    if (i == text.size()) return {Character::kUnfinished, i};
    const auto byte = static_cast<uint8_t>(text[i]);
    if (byte < low || byte > high) return {Character::kInvalid, i};
    low = 0x80;
    high = 0xBF;
  }
  return {Character::kWhole, size};
}

using CodePoints = std::vector<utf8proc_int32_t>;

int combining_class(utf8proc_int32_t code) { return utf8proc_get_property(code)->combining_class; }

// By class, and within a class in the order that they came.
void sort_marks(std::span<utf8proc_int32_t> marks) {
  std::multimap<int, utf8proc_int32_t> by_class;
  for (const utf8proc_int32_t mark : marks) by_class.emplace(combining_class(mark), mark);
  std::ranges::transform(by_class, marks.begin(), [](const auto& entry) { return entry.second; });
}

// utf8proc_map() would do this too, but it sorts a run of marks in quadratic time.
void decompose(std::string_view text, CodePoints& codes) {
  codes.clear();
  while (!text.empty()) {
    utf8proc_int32_t code = 0;
    text.remove_prefix(
        utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &code));
    std::array<utf8proc_int32_t, 4> parts{};  // no canonical decomposition is longer
    const auto count =
        utf8proc_decompose_char(code, parts.data(), parts.size(), UTF8PROC_DECOMPOSE, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  }
  for (auto run = codes.begin(); run != codes.end();) {
    const auto end = std::ranges::find(run, codes.end(), 0, combining_class);
    if (end - run > 1) sort_marks({run, end});
    run = end == codes.end() ? end : end + 1;
  }
}

void append_composed(CodePoints& codes, std::string& out) {
  // Some versions of utf8proc let a Hangul syllable swallow this vowel, which composes with
  // nothing.
  constexpr utf8proc_int32_t kLoneVowel = 0x11A7;
  constexpr auto kOptions = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  for (auto part = codes.begin(); part != codes.end();) {
    const auto end = std::find(part + 1, codes.end(), kLoneVowel);
    const auto count = utf8proc_normalize_utf32(&*part, end - part, kOptions);
    for (auto code = part; code != part + count; ++code) {
      std::array<uint8_t, 4> bytes{};
      const auto size = utf8proc_encode_char(*code, bytes.data());
      out.append(reinterpret_cast<const char*>(bytes.data()), size);
    }
    part = end;
  }
}

}  // namespace

void require_utf8(std::string_view text, std::string_view what) {
  for (size_t at = 0; at < text.size();) {
    if (is_ascii(text[at])) {
      ++at;
      continue;
    }
    const Character next = first_character(text.substr(at));
    if (next.state != Character::kWhole) {
      fail("{} is not valid UTF-8: byte 0x{:02X} at offset {}", what,
           static_cast<uint8_t>(text[at]), at);
    }
    at += next.size;
  }
}

std::string to_nfc(std::string_view text) {
  std::string out;
  out.reserve(text.size());
  CodePoints codes;
  // Nothing composes or changes places across the start of an ASCII character.
  for (auto at = text.begin(); at != text.end();) {
    auto begin = std::find_if_not(at, text.end(), is_ascii);
    const auto end = std::find_if(begin, text.end(), is_ascii);
    if (begin != at) --begin;
    out.append(at, begin);
    decompose({begin, end}, codes);
    append_composed(codes, out);
    at = end;
  }
  return out;
}

std::string Utf8Decoder::push(std::string_view bytes) {
  held_ += bytes;
  std::string text;
  std::string_view rest = held_;
  while (!rest.empty()) {
    const Character next = first_character(rest);
    if (next.state == Character::kUnfinished) break;
    text += next.state == Character::kWhole ? rest.substr(0, next.size) : kReplacement;
    rest.remove_prefix(next.size);
  }
  held_.erase(0, held_.size() - rest.size());
  return text;
}

std::string Utf8Decoder::finish() {
  std::string text(held_.empty() ? "" : kReplacement);
  held_.clear();
  return text;
}

}  // namespace lockstep
