// What the readers of calls have in common: their input and their output.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "chat/tools/place.h"
#include "chat/tools/types.h"

namespace lockstep {

// Some text of one of a reply's events.
struct ReplyPiece {
  enum class Kind { kReasoning, kAnswer, kCall, kArguments };

  Kind kind;
  std::string text;  // of a call, its name
};

using ReplyPieces = std::vector<ReplyPiece>;

// Joins it to the last piece if it can.
inline void add_piece(ReplyPiece::Kind kind, std::string_view text, ReplyPieces& to) {
  if (text.empty()) return;
  if (to.empty() || to.back().kind != kind || kind == ReplyPiece::Kind::kCall) {
    to.push_back({kind, {}});
  }
  to.back().text += text;
}

enum class Ending {
  kNotYet,
  kStop,  // the model ended the reply, so whatever it left open is as long as it will get
  kCut,   // something else did
};

enum class CallStatus { kOpen, kWhole, kNoCall };

// A position in the text so far. A copy looks ahead: if that reaches the end while the model has
// more to write, `starved` is set and what it found means nothing yet. No look goes far, so trying
// again at each new byte keeps the time linear.
struct Cursor {
  static constexpr size_t kMaxGap = 64;  // of whitespace between two tags

  bool at_end() {
    starved |= at == text.size() && ending != Ending::kStop;
    return at == text.size();
  }

  bool take(std::string_view tag) {
    const std::string_view next = text.substr(at, tag.size());
    if (next != tag) {
      starved |= tag.starts_with(next) && ending != Ending::kStop;
      return false;
    }
    at += tag.size();
    return true;
  }

  // Takes nothing.
  bool sees(std::string_view tag) {
    const bool found = take(tag);
    if (found) at -= tag.size();
    return found;
  }

  // False if there were none.
  bool skip(std::string_view bytes = kSpaces) {
    const size_t from = at;
    while (at - from < kMaxGap && !at_end() && bytes.find(text[at]) != bytes.npos) ++at;
    return at > from;
  }

  // The NAME of a tag such as <function=NAME>, whose start is `tag`.
  std::optional<std::string_view> take_named(std::string_view tag) {
    const size_t from = at;
    if (!take(tag)) return std::nullopt;
    const std::string_view rest = text.substr(at, kMaxTagName + 1);
    const size_t size = rest.find_first_of(">\n\r");
    starved |= size == rest.npos && rest.size() <= kMaxTagName && ending != Ending::kStop;
    const bool found = size != rest.npos && size > 0 && rest[size] == '>';
    at = found ? at + size + 1 : from;
    return found ? std::optional(rest.substr(0, size)) : std::nullopt;
  }

  std::string_view text;
  size_t at = 0;
  Ending ending = Ending::kNotYet;
  bool starved = false;
};

}  // namespace lockstep
