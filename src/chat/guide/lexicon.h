#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"

namespace lockstep {

// The tokens that can complete a tag, which has its first byte only once.
class TagEnders {
 public:
  TagEnders(const Tokenizer& tokenizer, std::string_view tag);

  // For a text that ends with so many bytes of the tag.
  std::span<const Token> after(size_t matched) const { return by_matched_[matched]; }

 private:
  std::vector<std::vector<Token>> by_matched_;
};

// The few tokens of a vocabulary that matter outside a grammar.
struct Lexicon {
  explicit Lexicon(const Tokenizer& tokenizer);

  TagEnders think;
  TagEnders think_end;
  TagEnders call;
  TagEnders call_line;
  std::vector<Token> continuations;  // those that hold only later bytes of a character
  std::vector<Token> closing;        // what is written at the thinking budget
};

}  // namespace lockstep
