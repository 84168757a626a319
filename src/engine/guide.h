#pragma once

#include <span>

#include "base/token_mask.h"

namespace lockstep {

// Says which tokens one reply may go on with. The answers depend on the reply's tokens alone, so
// drafts and other lanes change nothing.
//
// A `path` holds drafts: up to kMaxDrafts tokens that may follow the reply, each of which allows()
// has passed. None is a stop token of the request. All calls come on the engine's thread, and one
// that throws fails this request only.
class Guide {
 public:
  virtual ~Guide() = default;

  // False promises that any token may follow the reply and then the path. It must be cheap: the
  // device waits for it, and for allows().
  virtual bool restricts(std::span<const Token> path) = 0;
  virtual bool allows(std::span<const Token> path, Token token) = 0;
  // Where it restricts: writes every word, with just the tokens that allows() passes, and at least
  // one. The mask has room for RequestLimits::vocabulary. The device works meanwhile.
  virtual void write_mask(std::span<const Token> path, TokenMask mask) = 0;

  // The reply goes on with a token that allows() passes.
  virtual void append(Token token) = 0;
};

}  // namespace lockstep
