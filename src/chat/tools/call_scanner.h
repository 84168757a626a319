// Sorts a text into prose and tool calls.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "chat/tools/cursor.h"
#include "chat/tools/json_call.h"
#include "chat/tools/place.h"
#include "chat/tools/tagged_call.h"
#include "chat/tools/types.h"

namespace lockstep {

// It decides after every byte, so the result cannot depend on how the text is cut. Prose comes as
// ReplyPiece::Kind::kAnswer. The whitespace before a call is left out, and that after one too,
// unless it parts two stretches of prose.
class CallScanner {
 public:
  explicit CallScanner(CallRules rules);
  CallScanner(const CallScanner&) = delete;
  CallScanner& operator=(const CallScanner&) = delete;

  void push(std::string_view text, ReplyPieces& out);
  void finish(Ending ending, ReplyPieces& out);

  // All that was pushed, and where in it the prose that has been sent ends.
  std::string_view text() const { return text_; }
  size_t prose_end() const { return prose_end_; }
  // Whether a call has begun whose arguments are not whole.
  bool in_call() const {
    return state_ == State::kCall && (json_ ? json_->begun() : tagged_.begun());
  }

 private:
  enum class State { kProse, kOpener, kCall, kCloser };

  void read(Ending ending, ReplyPieces& out);
  // Each is false when it can go no further.
  bool read_prose(Cursor& in, ReplyPieces& out);
  bool read_opener(Cursor& in);
  bool read_call(Cursor& in, ReplyPieces& out);
  bool read_closer(Cursor& in);
  void send_prose(size_t end, ReplyPieces& out);

  CallRules rules_;
  std::string text_;
  size_t at_ = 0;
  size_t sent_ = 0;  // the text before this has been sent, or left out
  size_t prose_end_ = 0;
  size_t opener_end_ = 0;  // where prose goes on if the markup turns out to be no call
  ReplyPlace place_{Reasoning::kNone};
  State state_ = State::kProse;
  bool wrapped_ = false;  // in <tool_call>
  bool called_ = false;
  TaggedCalls tagged_;
  std::optional<JsonCall> json_;
};

}  // namespace lockstep
