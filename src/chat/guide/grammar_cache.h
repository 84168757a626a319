#pragma once

#include <cstddef>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>

#include "grammar/grammar.h"

namespace lockstep {

// The grammars that were used last. Any number of threads may use one at once.
class GrammarCache {
 public:
  using Compiled = std::shared_ptr<const grammar::Grammar>;

  // Keys count towards the capacity too.
  explicit GrammarCache(size_t bytes) : capacity_(bytes) {}

  // No lock is held while it compiles, so that a slow schema delays only its own request.
  Compiled get(std::string key, const std::function<Compiled()>& compile);

 private:
  struct Kept {
    std::string key;
    Compiled grammar;
    size_t bytes;
  };

  const size_t capacity_;
  std::mutex mutex_;
  std::list<Kept> kept_;  // the latest first
  std::unordered_map<std::string_view, std::list<Kept>::iterator> by_key_;
  size_t bytes_ = 0;
};

}  // namespace lockstep
