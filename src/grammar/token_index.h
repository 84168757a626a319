#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/numbers.h"

namespace lockstep::grammar {

// A vocabulary, arranged for making masks. Any number of threads may use one at once.
class TokenIndex {
 public:
  // A run of nodes of a trie that have one parent.
  struct Branches {
    int begin = 0;
    int end = 0;

    bool empty() const { return begin == end; }
  };
  // Tokens with equal bytes have a node each.
  struct TrieNode {
    Branches children;
    Token token = -1;  // that ends here, if any
    uint8_t byte = 0;
  };

  // The bytes of each token. One with none is in no mask.
  explicit TokenIndex(std::span<const std::string_view> pieces);

  int size() const { return starts_.size() - 1; }
  std::string_view bytes(Token token) const {
    return std::string_view(text_).substr(starts_[token], starts_[token + 1] - starts_[token]);
  }
  int longest() const { return longest_; }

  // One trie for each alphabet, of the words that no smaller one has, and last one of all the rest.
  std::span<const Branches> tries() const { return tries_; }
  const TrieNode& node(int index) const { return nodes_[index]; }
  // The mask of an alphabet's words of up to so many characters.
  std::span<const uint32_t> words(int alphabet, int characters) const;

 private:
  Branches add_trie(std::vector<Token>& tokens);

  std::string text_;
  std::vector<size_t> starts_{0};
  int longest_ = 0;
  std::vector<TrieNode> nodes_;
  std::vector<Branches> tries_;
  std::vector<std::vector<uint32_t>> words_;
};

}  // namespace lockstep::grammar
