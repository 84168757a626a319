// A schema's JSON, with its members in order, its numbers as written and each value's place known.
#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace lockstep::grammar {

struct Value {
  enum class Kind { kNull, kBoolean, kNumber, kString, kArray, kObject };

  Kind kind = Kind::kNull;
  std::string text;        // a string's content, or the spelling of another scalar
  long double number = 0;  // exact for integers of 64 bits
  std::vector<const Value*> members;
  std::vector<const Value*> by_key;  // an object's members, sorted
  const Value* parent = nullptr;
  std::string key;  // in an array, the index

  const Value* find(std::string_view name) const;
  bool is_true() const { return kind == Kind::kBoolean && text == "true"; }
};

using Kind = Value::Kind;

// The root comes first. Fails on a text that is not JSON, or is too large or too deep.
std::deque<Value> parse_document(std::string_view text);

// As JSON writes it, with the quotes.
std::string json_string(std::string_view text, bool ascii_only = false);

// An error that already names its keyword.
class Refusal : public Error {
 public:
  Refusal(const Value& keyword, std::string_view why);
};

// Runs `work`, and lays its failure to the keyword.
template <class Work>
auto blaming(const Value& keyword, const Work& work) {
  try {
    return work();
  } catch (const Refusal&) {
    throw;
  } catch (const Error& error) {
    throw Refusal(keyword, error.what());
  }
}

}  // namespace lockstep::grammar
