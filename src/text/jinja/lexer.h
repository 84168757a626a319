#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lockstep::jinja {

struct Token {
  enum class Kind {
    kText,  // Between tags, with white space control already applied.
    kOpenPrint,
    kClosePrint,
    kOpenTag,
    kCloseTag,
    kName,
    kString,  // With its escapes resolved.
    kInteger,
    kFloat,
    kSymbol,
    kEnd,
  };

  Kind kind = Kind::kEnd;
  std::string text;
  int line = 0;
};

// The last token is kEnd. `line` follows the lexer, so after a failure it says where.
std::vector<Token> tokenize(std::string_view source, int& line);

}  // namespace lockstep::jinja
