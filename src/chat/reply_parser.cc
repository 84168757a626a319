#include "chat/reply_parser.h"

#include <algorithm>
#include <utility>

namespace lockstep {

Reasoning reasoning_after(std::string_view prompt) {
  prompt = trimmed(prompt);
  if (prompt.ends_with(kOpenTag)) return Reasoning::kOpen;
  return prompt.ends_with(kCloseTag) ? Reasoning::kNone : Reasoning::kOptional;
}

size_t StopScanner::Pattern::advance(size_t state, char byte) const {
  while (state > 0 && text[state] != byte) state = borders[state];
  return text[state] == byte ? state + 1 : 0;
}

StopScanner::StopScanner(std::span<const std::string> stop_strings) {
  for (const std::string& text : stop_strings) {
    Pattern& pattern = patterns_.emplace_back(Pattern{text, {0, 0}});
    for (size_t i = 1; i < text.size(); ++i) {
      pattern.borders.push_back(pattern.advance(pattern.borders[i], text[i]));
    }
  }
  std::ranges::sort(patterns_, std::greater(), [](const Pattern& p) { return p.text.size(); });
}

std::string StopScanner::push(std::string_view text) {
  if (match_ || text.empty()) return {};
  size_t uncertain = 0;
  for (const char byte : text) {
    held_ += byte;
    uncertain = 0;
    for (Pattern& pattern : patterns_) {
      pattern.matched = pattern.advance(pattern.matched, byte);
      if (pattern.matched == pattern.text.size()) {
        match_ = pattern.text;
        held_.resize(held_.size() - pattern.matched);
        return finish();
      }
      uncertain = std::max(uncertain, pattern.matched);
    }
  }
  std::string certain = held_.substr(0, held_.size() - uncertain);
  held_.erase(0, certain.size());
  return certain;
}

std::string StopScanner::finish() {
  for (Pattern& pattern : patterns_) pattern.matched = 0;
  return std::exchange(held_, {});
}

ReplyParser::ReplyParser(Reasoning reasoning, std::span<const std::string> stop_strings,
                         const CallRules& rules)
    : stops_(stop_strings),
      place_(reasoning),
      drafts_({.tools = rules.tools, .exact = rules.exact}),
      answer_(rules),
      reasoned_(place_.part() == ReplyPlace::Part::kReasoning),
      after_tag_(reasoning == Reasoning::kOpen) {}

ReplyPieces ReplyParser::push(std::string_view bytes) {
  ReplyPieces pieces;
  for (const char byte : decoder_.push(bytes)) take(byte, pieces);
  return before_stop(pieces);
}

ReplyPieces ReplyParser::finish(Ending ending) {
  ReplyPieces pieces;
  for (const char byte : decoder_.finish()) take(byte, pieces);
  release(pieces);
  if (place_.part() == ReplyPlace::Part::kReasoning) end_in_reasoning(ending, pieces);
  answer_.finish(ending, pieces);
  ReplyPieces out = before_stop(pieces);
  add_piece(ReplyPiece::Kind::kAnswer, stops_.finish(), out);
  return out;
}

void ReplyParser::take(char byte, ReplyPieces& out) {
  if (after_tag_ && is_blank(byte)) return;
  after_tag_ = false;
  if (answering()) return answer_.push({&byte, 1}, out);

  const size_t matched = place_.think_bytes();
  const ReplyPlace::Mark mark = place_.push(byte);
  if (mark == ReplyPlace::Mark::kThink || mark == ReplyPlace::Mark::kThinkEnd) {
    reasoned_ = after_tag_ = true;
    held_.clear();
    return send_reasoning(drafts_.text().size(), out);
  }
  if (matched > 0 && place_.think_bytes() <= matched) release(out);
  held_ += byte;
  if (answering() || (place_.think_bytes() == 0 && !is_blank(byte))) release(out);
}

// What was held back is no tag after all.
void ReplyParser::release(ReplyPieces& out) {
  if (place_.part() == ReplyPlace::Part::kReasoning) {
    ReplyPieces unused;
    drafts_.push(held_, unused);
    send_reasoning(drafts_.prose_end(), out);
  } else {
    answer_.push(held_, out);
  }
  held_.clear();
}

void ReplyParser::send_reasoning(size_t end, ReplyPieces& out) {
  const std::string_view text = drafts_.text().substr(reasoning_sent_, end - reasoning_sent_);
  add_piece(ReplyPiece::Kind::kReasoning, text, out);
  reasoning_sent_ = end;
}

void ReplyParser::end_in_reasoning(Ending ending, ReplyPieces& out) {
  ReplyPieces unused;
  drafts_.finish(ending, unused);
  const std::string_view calls = drafts_.text().substr(drafts_.prose_end());
  const bool real = ending == Ending::kStop && !drafts_.in_call() && !trimmed(calls).empty();
  send_reasoning(real ? drafts_.prose_end() : drafts_.text().size(), out);
  if (real) answer_.push(calls, out);
}

// A stop string lies within one stretch of the answer's text.
ReplyPieces ReplyParser::before_stop(const ReplyPieces& pieces) {
  ReplyPieces out;
  for (const auto& [kind, text] : pieces) {
    if (stop_string()) break;
    if (kind == ReplyPiece::Kind::kCall) add_piece(ReplyPiece::Kind::kAnswer, stops_.finish(), out);
    add_piece(kind, kind == ReplyPiece::Kind::kAnswer ? stops_.push(text) : text, out);
  }
  return out;
}

}  // namespace lockstep
