// Sorts a reply's bytes into reasoning, answer and tool calls. The result does not depend on how
// the bytes are cut, and the time is linear.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "chat/reply.h"
#include "chat/tools/call_scanner.h"
#include "chat/tools/place.h"
#include "text/utf8.h"

namespace lockstep {

// Where the reasoning will be in the reply to a rendered conversation.
Reasoning reasoning_after(std::string_view prompt);

// Cuts a stream of text before the stop string that ends first; of two such, before the longer.
class StopScanner {
 public:
  // None of them may be empty.
  explicit StopScanner(std::span<const std::string> stop_strings);

  // The text that is now certain to come before any stop string. After a match, nothing.
  std::string push(std::string_view text);
  // What was held back, at the end of a stream. Another may follow.
  std::string finish();
  const std::optional<std::string>& match() const { return match_; }

 private:
  // Knuth, Morris and Pratt's automaton.
  struct Pattern {
    size_t advance(size_t state, char byte) const;

    std::string text;
    std::vector<size_t> borders;  // of each prefix, by its length
    size_t matched = 0;
  };

  std::vector<Pattern> patterns_;
  std::string held_;
  std::optional<std::string> match_;
};

// The tags are left out, and so is the whitespace on both sides of each. Pieces are valid UTF-8.
class ReplyParser {
 public:
  ReplyParser(Reasoning reasoning, std::span<const std::string> stop_strings,
              const CallRules& rules = {});

  ReplyPieces push(std::string_view bytes);
  // What was held back, at the end of the reply.
  ReplyPieces finish(Ending ending);

  // Whether the reasoning has begun, and whether it is over or there is none.
  bool reasoned() const { return reasoned_; }
  bool answering() const { return place_.part() == ReplyPlace::Part::kAnswer; }
  // Whether a call has begun whose arguments are not whole.
  bool in_call() const { return !stop_string() && answer_.in_call(); }
  const std::optional<std::string>& stop_string() const { return stops_.match(); }

 private:
  void take(char byte, ReplyPieces& out);
  void release(ReplyPieces& out);
  void send_reasoning(size_t end, ReplyPieces& out);
  void end_in_reasoning(Ending ending, ReplyPieces& out);
  ReplyPieces before_stop(const ReplyPieces& pieces);

  Utf8Decoder decoder_;
  StopScanner stops_;
  ReplyPlace place_;
  // Calls in the reasoning are real only if the reply ends with them, so they are held meanwhile.
  CallScanner drafts_;
  CallScanner answer_;
  size_t reasoning_sent_ = 0;
  bool reasoned_;
  bool after_tag_;    // nothing but whitespace has come since a tag
  std::string held_;  // whitespace, then the start of the tag that is awaited
};

}  // namespace lockstep
