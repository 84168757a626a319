// What the parser needs of a request's tools: their names, and the types of their parameters.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "chat/request.h"

namespace lockstep {

// Of a name in <function=NAME> or <parameter=NAME>, which holds no '>' and no line break.
inline constexpr size_t kMaxTagName = 256;

// The kinds of JSON value that a schema admits.
struct ValueType {
  enum Kind : uint8_t {
    kNull = 1,
    kBoolean = 2,
    kInteger = 4,
    kFraction = 8,
    kString = 16,
    kArray = 32,
    kObject = 64,
    kAny = 127,
  };

  bool admits(unsigned some) const { return (kinds & some) != 0; }

  unsigned kinds = kAny;
  std::vector<std::string> words;  // the strings that it names in `enum` or `const`
};

struct Signature {
  const ValueType& type(std::string_view key) const;

  std::map<std::string, ValueType, std::less<>> parameters;
  ValueType others;  // of parameters that are not declared
};

class ToolTypes {
 public:
  // Never fails, and takes time in proportion to the schemas' size. Whatever is unknown, broken or
  // too involved admits any value.
  explicit ToolTypes(std::span<const Tool> tools);

  bool declares(std::string_view name) const { return signatures_.contains(name); }
  const Signature& signature(std::string_view name) const;

 private:
  std::map<std::string, Signature, std::less<>> signatures_;
  Signature undeclared_;
};

// How a reply is searched for calls.
struct CallRules {
  std::shared_ptr<const ToolTypes> tools;  // without them it is not
  bool single = false;                     // whatever follows the first call is text
  // A guide holds the calls to the template's form, so no slip is looked for: a value ends at the
  // first line that begins with </parameter>, and only <tool_call> begins a call.
  bool exact = false;
};

}  // namespace lockstep
