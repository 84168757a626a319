#include "chat/reply_parser.h"

#include <algorithm>
#include <utility>

namespace lockstep {

std::string_view trimmed(std::string_view text) {
  text = text.substr(0, text.find_last_not_of(kSpaces) + 1);
  return text.empty() ? text : text.substr(text.find_first_not_of(kSpaces));
}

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

std::string StopScanner::finish() { return std::exchange(held_, {}); }

ReplyParser::ReplyParser(Reasoning reasoning, std::span<const std::string> stop_strings)
    : stops_(stop_strings),
      part_(reasoning == Reasoning::kNone       ? Part::kAnswer
            : reasoning == Reasoning::kOptional ? Part::kUndecided
                                                : Part::kReasoning),
      reasoned_(part_ == Part::kReasoning),
      after_tag_(reasoning == Reasoning::kOpen) {}

ReplyText ReplyParser::push(std::string_view bytes) {
  ReplyText out = sort(decoder_.push(bytes));
  out.answer = stops_.push(out.answer);
  return out;
}

ReplyText ReplyParser::finish() {
  ReplyText out = sort(decoder_.finish());
  release(out);
  out.answer = stops_.push(out.answer);
  out.answer += stops_.finish();
  return out;
}

ReplyText ReplyParser::sort(std::string_view text) {
  ReplyText out;
  for (const char byte : text) take(byte, out);
  return out;
}

void ReplyParser::take(char byte, ReplyText& out) {
  const bool space = kSpaces.find(byte) != std::string_view::npos;
  if (space && after_tag_) return;
  after_tag_ = false;

  const std::string_view tag = part_ == Part::kUndecided ? kOpenTag : kCloseTag;
  if (matched_ > 0 && byte != tag[matched_]) release(out);
  if (part_ == Part::kAnswer) {
    out.answer += byte;
    return;
  }
  held_ += byte;
  if (space) return;
  if (byte != tag[matched_]) {
    release(out);
  } else if (++matched_ == tag.size()) {
    part_ = part_ == Part::kUndecided ? Part::kReasoning : Part::kAnswer;
    reasoned_ = after_tag_ = true;
    held_.clear();
    matched_ = 0;
  }
}

// What was held back is no tag after all.
void ReplyParser::release(ReplyText& out) {
  if (part_ == Part::kUndecided) part_ = Part::kAnswer;
  (part_ == Part::kAnswer ? out.answer : out.reasoning) += held_;
  held_.clear();
  matched_ = 0;
}

}  // namespace lockstep
