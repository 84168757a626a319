#include "chat/tools/call_scanner.h"

#include <utility>

namespace lockstep {

CallScanner::CallScanner(CallRules rules) : rules_(std::move(rules)), tagged_(rules_) {}

void CallScanner::push(std::string_view text, ReplyPieces& out) {
  for (const char byte : text) {
    text_ += byte;
    read(Ending::kNotYet, out);
  }
}

void CallScanner::finish(Ending ending, ReplyPieces& out) {
  read(ending, out);
  if (in_call() || state_ == State::kCloser) return;
  const bool after_call = sent_ > prose_end_;
  if (!after_call || !trimmed(text().substr(sent_)).empty()) send_prose(text_.size(), out);
}

void CallScanner::read(Ending ending, ReplyPieces& out) {
  Cursor in = {.text = text_, .at = at_, .ending = ending};
  while (state_ == State::kProse    ? read_prose(in, out)
         : state_ == State::kOpener ? read_opener(in)
         : state_ == State::kCall   ? read_call(in, out)
                                    : read_closer(in)) {
  }
  at_ = in.at;
}

bool CallScanner::read_prose(Cursor& in, ReplyPieces& out) {
  if (in.at == in.text.size()) return false;
  const char byte = in.text[in.at++];
  if (!rules_.tools) {
    send_prose(in.at, out);
    return true;
  }
  const ReplyPlace::Mark mark = place_.push(byte);
  wrapped_ = mark == ReplyPlace::Mark::kCall || mark == ReplyPlace::Mark::kLateCall;
  const bool opens = wrapped_ || (mark == ReplyPlace::Mark::kFunction && !rules_.exact);
  if (opens && !(called_ && rules_.single)) {
    opener_end_ = in.at;
    if (!wrapped_) in.at -= kFunctionTag.size();
    state_ = State::kOpener;
  } else if (place_.call_bytes() == 0 && !is_blank(byte)) {
    send_prose(in.at, out);
  }
  return true;
}

bool CallScanner::read_opener(Cursor& in) {
  Cursor look = in;
  look.skip();
  if (look.starved) return false;
  json_.reset();
  if (look.sees("{")) json_.emplace(rules_);
  in.at = look.at;
  state_ = State::kCall;
  return true;
}

// Markup that is no call is read again as prose. A JSON call gets past another's opener only
// inside a string, and no two such readings can be inside the same kind of quotes at once, so no
// byte is read more than a few times.
bool CallScanner::read_call(Cursor& in, ReplyPieces& out) {
  const CallStatus status = json_ ? json_->read(in, out) : tagged_.read(in, wrapped_, out);
  if (status == CallStatus::kOpen) return false;
  if (status == CallStatus::kWhole) {
    called_ = true;
    state_ = State::kCloser;
  } else {
    in.at = opener_end_;
    send_prose(in.at, out);
    state_ = State::kProse;
  }
  return true;
}

bool CallScanner::read_closer(Cursor& in) {
  Cursor look = in;
  look.skip(json_ ? "} \t\r\n" : kSpaces);  // a brace too many is a common slip
  if (look.take(kCallEndTag)) {
    in.at = look.at;
  } else if (look.starved) {
    return false;
  }
  sent_ = in.at;
  place_.end_call();
  state_ = State::kProse;
  return true;
}

void CallScanner::send_prose(size_t end, ReplyPieces& out) {
  while (called_ && prose_end_ == 0 && sent_ < end && is_blank(text_[sent_])) ++sent_;
  add_piece(ReplyPiece::Kind::kAnswer, text().substr(sent_, end - sent_), out);
  prose_end_ = sent_ = end;
}

}  // namespace lockstep
