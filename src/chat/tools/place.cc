#include "chat/tools/place.h"

#include <algorithm>

namespace lockstep {

std::string_view trimmed(std::string_view text) {
  text = text.substr(0, text.find_last_not_of(kSpaces) + 1);
  return text.empty() ? text : text.substr(text.find_first_not_of(kSpaces));
}

void Quoting::push(char byte) {
  if (run_ > 0 && byte != last()) end_run();
  if (byte == '\n') {
    end_line();
  } else if (is_blank(byte)) {
    // The whitespace that a text begins with is no indentation.
    if (last() != 0) indent_ = static_cast<uint8_t>(std::min(indent_ + (byte == '\t' ? 4 : 1), 4));
  } else {
    if (fence_ > 0) leading_ = 0;  // a fence's closer is alone on its line
    if ((byte == '`' || byte == '~') && run_++ == 0) run_leads_ = line_ == Line::kEmpty;
    if (line_ == Line::kEmpty) line_ = indent_ == 4 || byte == '>' ? Line::kQuoted : Line::kMarks;
    if (line_ == Line::kMarks && static_cast<uint8_t>(byte) >= 'A') line_ = Line::kWords;
    tail_ = {tail_[1], tail_[2], byte};
  }
}

bool Quoting::after_sentence() const {
  constexpr std::string_view kEnds[] = {".", ":", "!", "?", "…", "。", "：", "！", "？"};
  const std::string_view tail(tail_.data(), tail_.size());
  return line_ == Line::kWords && leading_ == 0 && fence_ == 0 && span_ == 0 &&
         std::ranges::any_of(kEnds, [&](std::string_view end) { return tail.ends_with(end); });
}

void Quoting::end_run() {
  if (run_leads_ && run_ >= 3 && run_ != span_) {
    leading_ = run_;
    leading_byte_ = last();
  } else if (last() == '`' && fence_ == 0) {
    if (leading_ > 0 && leading_byte_ == '`') {  // it opened inline code, not a fence
      span_ = leading_;
      leading_ = 0;
    }
    if (span_ == 0) {
      span_ = run_;
    } else if (span_ == run_) {
      span_ = 0;
    }
  }
  run_ = 0;
}

void Quoting::end_line() {
  if (line_ == Line::kEmpty || leading_ > 0) span_ = 0;
  if (fence_ == 0) {
    fence_ = leading_;
    fence_byte_ = leading_byte_;
  } else if (leading_ >= fence_ && leading_byte_ == fence_byte_) {
    fence_ = 0;
  }
  leading_ = 0;
  indent_ = 0;
  line_ = Line::kEmpty;
}

ReplyPlace::ReplyPlace(Reasoning reasoning)
    : part_(reasoning == Reasoning::kNone       ? Part::kAnswer
            : reasoning == Reasoning::kOptional ? Part::kUndecided
                                                : Part::kReasoning) {}

ReplyPlace::Mark ReplyPlace::push(char byte) {
  if (const Mark mark = match_think(byte); mark != Mark::kNone) {
    *this = ReplyPlace(mark == Mark::kThink ? Reasoning::kOpen : Reasoning::kNone);
    return mark;
  }
  if (part_ == Part::kReasoning) return Mark::kNone;
  const Mark mark = match_call(byte);
  quoting_.push(byte);
  return mark;
}

ReplyPlace::Mark ReplyPlace::match_think(char byte) {
  if (part_ == Part::kAnswer) return Mark::kNone;
  const bool undecided = part_ == Part::kUndecided;
  const std::string_view tag = undecided ? kOpenTag : kCloseTag;
  if (byte == tag[think_bytes_]) {
    if (++think_bytes_ == tag.size()) return undecided ? Mark::kThink : Mark::kThinkEnd;
  } else if (!undecided) {
    think_bytes_ = byte == tag[0] ? 1 : 0;
  } else if (think_bytes_ > 0 || !is_blank(byte)) {
    part_ = Part::kAnswer;
    think_bytes_ = 0;
  }
  return Mark::kNone;
}

ReplyPlace::Mark ReplyPlace::match_call(char byte) {
  if (call_bytes_ == 0) {
    if (byte != '<') return Mark::kNone;
    late_ = quoting_.after_sentence();
    if (!late_ && !quoting_.clear()) return Mark::kNone;
    bare_ = !late_ && quoting_.last() != '>';  // else it may be the second line of a quoted call
  } else if (call_bytes_ == 1) {
    bare_ = bare_ && byte == kFunctionTag[1];
  }
  const std::string_view tag = bare_ ? kFunctionTag : late_ ? kCallLine : kCallTag;
  call_bytes_ = byte == tag[call_bytes_] ? call_bytes_ + 1 : 0;
  if (call_bytes_ < tag.size()) return Mark::kNone;
  call_bytes_ = 0;
  return bare_ ? Mark::kFunction : late_ ? Mark::kLateCall : Mark::kCall;
}

}  // namespace lockstep
