#pragma once

#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "grammar/schema/document.h"

namespace lockstep::grammar {

// Finds what a $ref means within its own document. Nothing is ever fetched.
class References {
 public:
  explicit References(const std::deque<Value>& document);

  // Null if it is not in the document.
  const Value* target(const Value& reference) const;

 private:
  std::map<std::string_view, const Value*> resources_;                         // by $id
  std::map<std::pair<const Value*, std::string_view>, const Value*> anchors_;  // by resource
};

}  // namespace lockstep::grammar
