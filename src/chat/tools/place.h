// Where a reply stands: in its reasoning or its answer, and whether a tool call can begin there.
// The parser and the guides both go by this, so they cannot disagree.
#pragma once

#include <array>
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
inline constexpr std::string_view kCallLine = "<tool_call>\n";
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
// indented block or a block quote, or within a sentence.
class Quoting {
 public:
  void push(char byte);
  // Whether what comes next begins a line and is not quoted.
  bool clear() const { return line_ == Line::kEmpty && indent_ < 4 && fence_ == 0 && span_ == 0; }
  // Whether it follows a whole sentence on its line, and is not quoted.
  bool after_sentence() const;
  // The last byte that was not whitespace, or 0.
  char last() const { return tail_.back(); }

  bool operator==(const Quoting&) const = default;

 private:
  enum class Line : uint8_t { kEmpty, kQuoted, kMarks, kWords };  // marks: "1." or "-", so far

  void end_run();
  void end_line();

  uint32_t run_ = 0;      // the length of the run of backticks or tildes that is being read
  uint32_t leading_ = 0;  // of the run that began this line, while it may be a fence
  uint32_t fence_ = 0;    // of the run that opened the fence that is open
  uint32_t span_ = 0;     // of the run that opened inline code in this paragraph
  uint8_t indent_ = 0;
  std::array<char, 3> tail_ = {};  // the last bytes that were not whitespace
  char leading_byte_ = 0;
  char fence_byte_ = 0;
  Line line_ = Line::kEmpty;
  bool run_leads_ = false;
};

// A small value, cheap to copy. It is fed a reply's bytes, apart from those inside calls.
class ReplyPlace {
 public:
  enum class Part : uint8_t { kUndecided, kReasoning, kAnswer };  // undecided: <think> may come
  // The tag that a byte completes. Those of calls count only in the answer, and only unquoted.
  // After a sentence kCallTag may be a mention, so there it takes kCallLine, which no JSON can
  // hold.
  enum class Mark : uint8_t { kNone, kThink, kThinkEnd, kCall, kLateCall, kFunction };

  explicit ReplyPlace(Reasoning reasoning);

  Mark push(char byte);
  // After a call's last byte. Another may follow at once.
  void end_call() { *this = ReplyPlace(Reasoning::kNone); }

  Part part() const { return part_; }
  // Whether what comes next begins a line of the answer, and is not quoted.
  bool at_line_start() const { return part_ != Part::kReasoning && quoting_.clear(); }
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
  bool late_ = false;  // the call's tag began after a sentence
  bool bare_ = false;  // the call's tag may be kFunctionTag; past its second byte, it is
};

}  // namespace lockstep
