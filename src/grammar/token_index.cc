#include "grammar/token_index.h"

#include <algorithm>
#include <array>
#include <functional>

#include "base/token_mask.h"
#include "grammar/alphabet.h"

namespace lockstep::grammar {
namespace {

constexpr int kLengths = kLongestWord + 1;

}  // namespace

TokenIndex::TokenIndex(std::span<const std::string_view> pieces)
    : words_(kAlphabets * kLengths, std::vector<uint32_t>(mask_words(pieces.size()))) {
  std::array<std::vector<Token>, kAlphabets + 1> groups;
  for (Token token = 0; token < std::ssize(pieces); ++token) {
    const std::string_view piece = pieces[token];
    text_ += piece;
    starts_.push_back(text_.size());
    longest_ = std::max<int>(longest_, piece.size());
    if (piece.empty()) continue;
    const auto [first, characters] = spelling_of(piece);
    groups[first].push_back(token);
    for (int alphabet = first; alphabet < kAlphabets; ++alphabet) {
      add_to_mask(words_[alphabet * kLengths + characters], token);
    }
  }
  for (size_t mask = 0; mask < words_.size(); ++mask) {
    if (mask % kLengths == 0) continue;
    std::ranges::transform(words_[mask], words_[mask - 1], words_[mask].begin(), std::bit_or());
  }
  for (std::vector<Token>& group : groups) tries_.push_back(add_trie(group));
  nodes_.shrink_to_fit();
}

std::span<const uint32_t> TokenIndex::words(int alphabet, int characters) const {
  return words_[alphabet * kLengths + characters];
}

// Lays the nodes out in the order in which a walk with a stack visits them.
TokenIndex::Branches TokenIndex::add_trie(std::vector<Token>& tokens) {
  std::ranges::sort(tokens, {}, [&](Token token) { return bytes(token); });
  struct Subtree {
    int parent;
    size_t depth;
    std::span<const Token> tokens;  // all longer than `depth`
  };
  const int root = nodes_.size();
  nodes_.emplace_back();
  std::vector<Subtree> todo{{root, 0, tokens}};
  while (!todo.empty()) {
    auto [parent, depth, rest] = todo.back();
    todo.pop_back();
    nodes_[parent].children.begin = nodes_.size();
    while (!rest.empty()) {
      const char byte = bytes(rest[0])[depth];
      const auto ends_here = [&, length = depth + 1](size_t index) {
        return bytes(rest[index]).size() == length;
      };
      TrieNode& node = nodes_.emplace_back(TrieNode{.byte = static_cast<uint8_t>(byte)});
      if (ends_here(0)) {
        node.token = rest[0];
        rest = rest.subspan(1);
      }
      size_t below = 0;
      while (below < rest.size() && bytes(rest[below])[depth] == byte && !ends_here(below)) ++below;
      if (below > 0)
        todo.push_back({static_cast<int>(nodes_.size()) - 1, depth + 1, rest.first(below)});
      rest = rest.subspan(below);
    }
    nodes_[parent].children.end = nodes_.size();
  }
  return nodes_[root].children;
}

}  // namespace lockstep::grammar
