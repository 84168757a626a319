// Where a reply stands: in its reasoning or its answer, and whether a tool call can begin there.
// The parser and the guides both go by this, so they cannot disagree.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "chat/reply.h"

namespace lockstep {

// Each has its first byte only once, so a match that fails can start again at the byte that broke
// it.
inline constexpr std::string_view kOpenTag = "<think>";
inline constexpr std::string_view kCloseTag = "</think>";
inline constexpr std::string_view kCallTag = "<tool_call>";
inline constexpr std::string_view kCallEndTag = "</tool_call>";
inline constexpr std::string_view kFunctionTag = "<function=";
inline constexpr std::string_view kFunctionEndTag = "</function>";
inline constexpr std::string_view kParameterTag = "<parameter=";
inline constexpr std::string_view kParameterEndTag = "</parameter>";

inline constexpr std::string_view kSpaces = " \t\n\v\f\r";
constexpr bool is_blank(char byte) { return byte == ' ' || (byte >= '\t' && byte <= '\r'); }
// Without the ASCII whitespace at its ends.
std::string_view trimmed(std::string_view text);

// Follows Markdown far enough to tell where text is quoted: in a fence, between backticks, in an
// indented block, or after other text on its line.
class Quoting {
 public:
  void push(char byte);
  // Whether what comes next begins a line and is not quoted.
  bool clear() const { return line_empty_ && indent_ < 4 && fence_ == 0 && span_ == 0; }
  // The last byte that was not whitespace, or 0.
  char last() const { return last_; }

  bool operator==(const Quoting&) const = default;

 private:
  void end_run();
  void end_line();

  uint32_t run_ = 0;      // the length of the run of backticks or tildes that is being read
  uint32_t leading_ = 0;  // of the run that began this line, while it may be a fence
  uint32_t fence_ = 0;    // of the run that opened the fence that is open
  uint32_t span_ = 0;     // of the run that opened inline code in this paragraph
  uint8_t indent_ = 0;
  char last_ = 0;
  char leading_byte_ = 0;
  char fence_byte_ = 0;
  bool line_empty_ = true;
  bool run_leads_ = false;
};

// A small value, cheap to copy. It is fed a reply's bytes, apart from those inside calls.
class ReplyPlace {
 public:
  enum class Part : uint8_t { kUndecided, kReasoning, kAnswer };  // undecided: <think> may come
  // The tag that a byte completes. Those of calls count only in the answer, and only unquoted.
  enum class Mark : uint8_t { kNone, kThink, kThinkEnd, kCall, kFunction };

  explicit ReplyPlace(Reasoning reasoning);

  Mark push(char byte);
  // After a call's last byte. Another may follow at once.
  void end_call() { *this = ReplyPlace(Reasoning::kNone); }

  Part part() const { return part_; }
  // Whether kCallTag, fed now, would begin a call.
  bool may_call() const { return part_ != Part::kReasoning && quoting_.clear(); }
  // How many of the last bytes may be the start of the awaited <think> or </think>, and of a call.
  size_t think_bytes() const { return think_bytes_; }
  size_t call_bytes() const { return call_bytes_; }

  bool operator==(const ReplyPlace&) const = default;

 private:
  Mark match_think(char byte);
  Mark match_call(char byte);

  Quoting quoting_;
  Part part_;
  uint8_t think_bytes_ = 0;
  uint8_t call_bytes_ = 0;
  bool bare_ = false;  // the call's tag may be kFunctionTag; past its second byte, it is
};

}  // namespace lockstep
