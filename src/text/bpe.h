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

  // Words repeat, so while one text is encoded, each slot remembers where the tokens of its latest
  // word are. The words must outlive it, and their tokens must stay in place.
  class Memo {
   public:
    explicit Memo(size_t text_bytes);

   private:
    friend class Bpe;
    struct Seen {
      std::string_view word;
      uint32_t begin = 0;
      uint32_t end = 0;
    };
    std::vector<Seen> slots_;
  };

  // Takes n log n in the length of a word.
  void encode(std::span<const std::string_view> words, Memo& memo, std::vector<Token>& out) const;

 private:
  struct Merge {
    Token left = -1;  // in a free slot
    Token right = 0;
    uint32_t rank = 0;
    Token result = 0;
  };
  class Word;

  // The slot that holds this pair, or else the free one that would.
  size_t slot_of(Token left, Token right) const;
  const Merge* find_merge(Token left, Token right) const;

  std::array<Token, 256> byte_tokens_{};
  std::vector<Merge> merges_;  // a hash table, under half full
  uint64_t hash_seed_;         // random, so that no file can crowd its merges together
  std::unordered_map<std::string_view, Token> whole_words_;  // empty unless the rules ask for them
};

}  // namespace lockstep
