// The tokens of recent stretches of text between added tokens. A conversation comes again with
// every turn, so most of a long prompt is here.
#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/numbers.h"

namespace lockstep {

// Only equal text in an equal scope is a hit, so speed tells nothing of another scope's prompts.
// Any number of threads may use one at once.
class StretchCache {
 public:
  // Past so many bytes, the stretch that was used longest ago goes.
  explicit StretchCache(size_t budget) : budget_(budget) {}

  // Appends the tokens of the text, if they are here.
  bool recall(std::string_view scope, std::string_view text, std::vector<Token>& out);
  void keep(std::string_view scope, std::string_view text, std::span<const Token> tokens);

 private:
  using Key = std::pair<std::string_view, std::string_view>;
  struct Entry {
    Key key() const { return {scope, text}; }
    size_t bytes() const;

    std::string scope;
    std::string text;
    std::vector<Token> tokens;
  };

  const size_t budget_;
  std::mutex mutex_;
  size_t bytes_ = 0;
  std::list<Entry> entries_;  // the latest first
  std::map<Key, std::list<Entry>::iterator> index_;
};

}  // namespace lockstep
