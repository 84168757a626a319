#pragma once

#include <functional>
#include <memory>
#include <span>

#include "chat/guide/demands.h"
#include "engine/guide.h"
#include "text/tokenizer.h"

namespace lockstep {

// Makes the guides that hold replies to their thinking budget, tool choice and schema. It keeps the
// latest compiled grammars, within a bound. Any number of threads may use one at once.
class Guides {
 public:
  // The tokenizer must outlive this, and this must outlive its guides.
  Guides(const Tokenizer& tokenizer, std::span<const Token> stop_tokens);
  ~Guides();

  // For Request::new_guide: empty if the reply is free. Fails with BadSchema, naming the keyword,
  // on a response schema that cannot be enforced. All slow work is done here, the first call's too.
  std::function<std::unique_ptr<Guide>()> plan(const Demands& demands) const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace lockstep
