// The one thing that the engine asks of a source of guesses.
#pragma once

#include <array>
#include <span>

#include "base/numbers.h"

namespace lockstep {

// A list that allocates nothing.
template <class Item, int kMost>
class Few {
 public:
  void push_back(const Item& item) { items_[size_++] = item; }

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  bool full() const { return size_ == kMost; }
  const Item& operator[](int index) const { return items_[index]; }
  Item* begin() { return items_.data(); }
  Item* end() { return begin() + size_; }
  const Item* begin() const { return items_.data(); }
  const Item* end() const { return begin() + size_; }

 private:
  std::array<Item, kMost> items_{};
  int size_ = 0;
};

enum Source { kFromModel, kFromText, kSources };

struct Guess {
  Token token = 0;
  float chance = 0;  // as its source sees it
};

inline constexpr int kMaxGuesses = 4;
using Guesses = Few<Guess, kMaxGuesses>;

class Guesser {
 public:
  // What may follow the sequence's last token and then `path`: distinct tokens, the likeliest
  // first. A path holds at most kMaxDrafts tokens.
  virtual Guesses after(std::span<const Token> path) const = 0;

 protected:
  ~Guesser() = default;
};

}  // namespace lockstep
