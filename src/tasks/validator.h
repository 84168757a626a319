// Checks finished JSON against a JSON Schema. A grammar cannot: it allows one order of keys and one
// spelling of a number, and a model that writes freely may choose any.
#pragma once

#include <memory>
#include <string_view>

namespace lockstep::tasks {

// Copies are cheap.
class Validator {
 public:
  // Fails, naming the keyword, on one that is malformed or that cannot be checked.
  explicit Validator(std::string_view schema);

  // False too if the text is not JSON, or nests more than 64 deep.
  bool accepts(std::string_view text) const;

 private:
  struct Schema;
  std::shared_ptr<const Schema> schema_;
};

}  // namespace lockstep::tasks
