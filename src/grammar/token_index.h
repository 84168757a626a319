#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "base/numbers.h"

namespace lockstep::grammar {

// A vocabulary, arranged for making masks. Any number of threads may use one at once.
class TokenIndex {
 public:
  // The bytes of each token. One with none is in no mask.
  explicit TokenIndex(std::span<const std::string_view> pieces);
  ~TokenIndex();

  int size() const;
  std::string_view bytes(Token token) const;

 private:
  struct Parts;
  std::unique_ptr<const Parts> parts_;
};

}  // namespace lockstep::grammar
