// Makes the mask of a state by walking the vocabulary's tries with the automaton.
//
// Where a machine takes many bytes, as in a string, that would be most of the vocabulary. Such an
// item is taken apart from its stack: which tokens stay within the machine is worked out once,
// mostly by a proof, and only those that run past its end are walked for each mask.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "base/token_mask.h"
#include "grammar/alphabet.h"
#include "grammar/automaton.h"
#include "grammar/token_index.h"

namespace lockstep::grammar {

class Masker {
 public:
  // All three must outlive this.
  Masker(const Grammar& grammar, Automaton& automaton, const TokenIndex& tokens)
      : grammar_(grammar), automaton_(automaton), tokens_(tokens) {}

  void write(int state, TokenMask mask);
  size_t bytes_held() const { return bytes_; }

 private:
  using Branches = TokenIndex::Branches;
  using Item = Automaton::Item;

  // What the vocabulary does from one position in a machine.
  struct Reach {
    std::vector<uint32_t> within;
    std::vector<Branches> beyond;  // the rest of tokens within which the machine may end
    size_t work = 0;
  };

  bool is_wide(const Item& item) const;
  const Reach& reach_of(const Item& item);
  Reach find_reach(const Item& item);
  // Adds the tokens that the state takes. Returns the work, as if no step were known.
  size_t walk(Branches from, int state, TokenMask mask, std::vector<Branches>* beyond = nullptr);
  void remove_all(Branches from, TokenMask mask) const;

  const Grammar& grammar_;
  Automaton& automaton_;
  const TokenIndex& tokens_;
  std::map<Item, Reach> reaches_;
  size_t bytes_ = 0;  // of those
  std::vector<std::pair<Branches, int>> todo_;
};

}  // namespace lockstep::grammar
