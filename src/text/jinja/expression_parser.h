#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace lockstep::jinja {

// A cursor over tokens that reads expressions, with jinja2's precedences.
class ExpressionParser {
 public:
  // `line` follows the cursor, so after a failure it says where.
  ExpressionParser(std::vector<Token> tokens, int& line);

  const Token& peek(size_t ahead = 0) const;
  const Token& next();
  // These two match a name or a symbol.
  bool at(std::string_view text, size_t ahead = 0) const;
  bool accept(std::string_view text);
  void expect(std::string_view text);
  const Token& expect(Token::Kind kind, std::string_view description);
  [[noreturn]] void fail_expected(std::string_view description) const;

  // From the loosest binding to the tightest.
  using Rule = ExpressionPtr (ExpressionParser::*)();
  ExpressionPtr tuple(Rule item);  // One item without a comma is not a tuple.
  ExpressionPtr conditional();
  ExpressionPtr disjunction();
  ExpressionPtr variable();
  ExpressionPtr target();
  // Reads `name(arguments)` after a `|`.
  ExpressionPtr filter(ExpressionPtr subject);

  ExpressionPtr node(Expression::Kind kind, ExpressionPtr first = {}, ExpressionPtr second = {});
  ExpressionPtr literal(Value value);

 private:
  using Operators = std::initializer_list<std::pair<std::string_view, Operator>>;

  ExpressionPtr conjunction();
  ExpressionPtr negation();
  ExpressionPtr comparison();
  ExpressionPtr sum();
  ExpressionPtr concatenation();
  ExpressionPtr product();
  ExpressionPtr power();
  ExpressionPtr filtered();
  ExpressionPtr signed_value();
  ExpressionPtr postfix(ExpressionPtr owner);
  ExpressionPtr primary();

  std::optional<Operator> accept_operator(Operators operators);
  ExpressionPtr arithmetic(Operators operators, Rule operand);
  ExpressionPtr test(ExpressionPtr subject);
  ExpressionPtr attribute(ExpressionPtr owner);
  ExpressionPtr subscript(ExpressionPtr owner);
  ExpressionPtr collection(Expression::Kind kind, std::string_view closer);
  ExpressionPtr number();
  void read_arguments(Expression& call);
  Text read_name();

  std::vector<Token> tokens_;
  size_t position_ = 0;
  int& line_;
  int depth_ = 0;
};

}  // namespace lockstep::jinja
