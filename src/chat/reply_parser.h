// Sorts a reply's bytes into reasoning and answer. The result does not depend on how the bytes are
// cut, and each byte is looked at once.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "chat/reply.h"
#include "chat/tools/place.h"
#include "text/utf8.h"

namespace lockstep {

// Without the ASCII whitespace at its ends.
std::string_view trimmed(std::string_view text);

// Where the reasoning will be in the reply to a rendered conversation.
Reasoning reasoning_after(std::string_view prompt);

// Cuts a stream of text before the stop string that ends first; of two such, before the longer.
class StopScanner {
 public:
  // None of them may be empty.
  explicit StopScanner(std::span<const std::string> stop_strings);

  // The text that is now certain to come before any stop string. After a match, nothing.
  std::string push(std::string_view text);
  // What was held back, at the end of the stream.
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

// Valid UTF-8, both of them.
struct ReplyText {
  std::string reasoning;
  std::string answer;
};

// The tags are left out, and so is the whitespace on both sides of each.
class ReplyParser {
 public:
  ReplyParser(Reasoning reasoning, std::span<const std::string> stop_strings);

  ReplyText push(std::string_view bytes);
  // What was held back, at the end of the reply.
  ReplyText finish();

  // Whether the reasoning has begun, and whether it is over or there is none.
  bool reasoned() const { return reasoned_; }
  bool answering() const { return part_ == Part::kAnswer; }
  const std::optional<std::string>& stop_string() const { return stops_.match(); }

 private:
  enum class Part { kUndecided, kReasoning, kAnswer };

  ReplyText sort(std::string_view text);
  void take(char byte, ReplyText& out);
  void release(ReplyText& out);

  Utf8Decoder decoder_;
  StopScanner stops_;
  Part part_;
  bool reasoned_;
  bool after_tag_;      // nothing but whitespace has come since a tag
  std::string held_;    // whitespace, then the start of the tag that is awaited
  size_t matched_ = 0;  // the bytes of that tag
};

}  // namespace lockstep
