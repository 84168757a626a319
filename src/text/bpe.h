#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/numbers.h"
#include "text/vocabulary.h"

namespace lockstep {

// Merges the bytes of a word: always the adjacent pair of lowest rank, the leftmost on a tie. It
// never gives a control token. A byte that has no token is dropped, as `tokenizers` drops it.
class Bpe {
 public:
  // The vocabulary's tokens must outlive this.
  explicit Bpe(const Vocabulary& vocabulary);

  // Takes n log n in the length of a word.
  void encode(std::span<const std::string_view> words, std::vector<Token>& out) const;

 private:
  struct Merge {
    Token left;
    Token right;
    uint32_t rank;
    Token result;
  };
  class Word;

  const Merge* find_merge(Token left, Token right) const;

  std::array<Token, 256> byte_tokens_{};
  std::vector<Merge> merges_;          // sorted by left, then right
  std::vector<uint32_t> first_merge_;  // where each left token's merges start, and then the end
  std::unordered_map<std::string_view, Token> whole_words_;  // empty unless the rules ask for them
};

}  // namespace lockstep
