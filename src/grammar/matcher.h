#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "base/token_mask.h"
#include "grammar/grammar.h"
#include "grammar/token_index.h"

namespace lockstep::grammar {

// Follows one text through a grammar. States are values, so a tree of drafts can branch from one.
// One thread uses it at a time. A call fails with TooComplex if the text can be read in too many
// ways at once; that, too, depends on the text alone.
class Matcher {
 public:
  // How far a text has come. It lasts until settle() is given another.
  struct State {
    uint64_t id = 0;
  };

  // The index must outlive this.
  Matcher(std::shared_ptr<const Grammar> grammar, const TokenIndex& tokens);
  ~Matcher();

  State start();
  // Nothing if no string of the grammar goes on so.
  std::optional<State> after(State state, std::string_view bytes);
  // Whether the text may end here.
  bool accepts(State state);
  // Writes every word: the tokens for whose bytes after() gives a state. The mask has room for
  // all of the index.
  void write_mask(State state, TokenMask mask);

  // No other state will be used again, so their memory may go. Use the result in its place.
  State settle(State state);
  size_t bytes_held() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace lockstep::grammar
