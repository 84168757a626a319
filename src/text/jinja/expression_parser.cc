#include "text/jinja/expression_parser.h"

#include <algorithm>
#include <charconv>

#include "text/jinja/limits.h"

namespace lockstep::jinja {
namespace {

using Kind = Expression::Kind;
using enum Token::Kind;

// A long chain such as `a + b + ...` is a deep tree although the parser does not recurse for it.
void add_operand(Expression& parent, ExpressionPtr operand) {
  parent.depth = std::max(parent.depth, operand->depth + 1);
  check_depth(parent.depth, kMaxNesting);
  parent.operands.push_back(std::move(operand));
}

template <class Number>
Number read_number(std::string_view digits) {
  Number number{};
  if (std::from_chars(digits.data(), digits.data() + digits.size(), number).ec != std::errc()) {
    fail("a number is out of range");
  }
  return number;
}

}  // namespace

ExpressionParser::ExpressionParser(std::vector<Token> tokens, int& line)
    : tokens_(std::move(tokens)), line_(line) {
  line_ = peek().line;
}

const Token& ExpressionParser::peek(size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::next() {
  const Token& token = peek();
  ++position_;
  line_ = token.line;
  return token;
}

bool ExpressionParser::at(std::string_view text, size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == kName || token.kind == kSymbol) && token.text == text;
}

bool ExpressionParser::accept(std::string_view text) {
  if (!at(text)) return false;
  next();
  return true;
}

void ExpressionParser::expect(std::string_view text) {
  if (!accept(text)) fail_expected(fmt::format("'{}'", text));
}

const Token& ExpressionParser::expect(Token::Kind kind, std::string_view description) {
  if (peek().kind != kind) fail_expected(description);
  return next();
}

void ExpressionParser::fail_expected(std::string_view description) const {
  line_ = peek().line;
  if (peek().kind == kString) fail("expected {}, not a string", description);
  fail("expected {}, not '{}'", description, peek().text.substr(0, kMaxNameBytes));
}

ExpressionPtr ExpressionParser::node(Kind kind, ExpressionPtr first, ExpressionPtr second) {
  auto result = std::make_unique<Expression>();
  result->kind = kind;
  result->line = line_;
  if (first) add_operand(*result, std::move(first));
  if (second) add_operand(*result, std::move(second));
  return result;
}

ExpressionPtr ExpressionParser::literal(Value value) {
  ExpressionPtr result = node(Kind::kLiteral);
  result->literal = std::move(value);
  return result;
}

Text ExpressionParser::read_name() { return Text(expect(kName, "a name").text); }

ExpressionPtr ExpressionParser::tuple(Rule item) {
  ExpressionPtr first = (this->*item)();
  if (!at(",")) return first;
  ExpressionPtr result = node(Kind::kTuple, std::move(first));
  while (accept(",") && !at(")") && peek().kind != kCloseTag && peek().kind != kClosePrint) {
    add_operand(*result, (this->*item)());
  }
  return result;
}

ExpressionPtr ExpressionParser::variable() {
  Text name = read_name();
  ExpressionPtr result = node(Kind::kVariable);
  result->name = std::move(name);
  return result;
}

ExpressionPtr ExpressionParser::target() {
  const Level level(depth_, kMaxNesting);
  if (accept("(")) {
    ExpressionPtr result = tuple(&ExpressionParser::target);
    expect(")");
    return result;
  }
  ExpressionPtr result = variable();
  if (!accept(".")) return result;
  result = node(Kind::kAttribute, std::move(result));
  result->name = read_name();
  return result;
}

ExpressionPtr ExpressionParser::conditional() {
  const Level level(depth_, kMaxNesting);
  ExpressionPtr result = disjunction();
  while (accept("if")) {
    result = node(Kind::kConditional, std::move(result), disjunction());
    add_operand(*result, accept("else") ? conditional() : literal(Undefined{Text("else")}));
  }
  return result;
}

ExpressionPtr ExpressionParser::disjunction() {
  ExpressionPtr result = conjunction();
  while (accept("or")) result = node(Kind::kOr, std::move(result), conjunction());
  return result;
}

ExpressionPtr ExpressionParser::conjunction() {
  ExpressionPtr result = negation();
  while (accept("and")) result = node(Kind::kAnd, std::move(result), negation());
  return result;
}

ExpressionPtr ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const Level level(depth_, kMaxNesting);
  return node(Kind::kNot, negation());
}

std::optional<Operator> ExpressionParser::accept_operator(Operators operators) {
  for (const auto& [text, op] : operators) {
    if (accept(text)) return op;
  }
  return {};
}

ExpressionPtr ExpressionParser::comparison() {
  using enum Operator;
  ExpressionPtr chain = node(Kind::kComparison, sum());
  while (const auto op = accept_operator({{"==", kEqual},
                                          {"!=", kNotEqual},
                                          {"<", kLess},
                                          {"<=", kLessOrEqual},
                                          {">", kGreater},
                                          {">=", kGreaterOrEqual},
                                          {"in", kIn},
                                          {"not", kNotIn}})) {
    if (op == kNotIn) expect("in");
    chain->operators.push_back(*op);
    add_operand(*chain, sum());
  }
  return chain->operators.empty() ? std::move(chain->operands[0]) : std::move(chain);
}

ExpressionPtr ExpressionParser::arithmetic(Operators operators, Rule operand) {
  ExpressionPtr result = (this->*operand)();
  while (const auto op = accept_operator(operators)) {
    result = node(Kind::kArithmetic, std::move(result), (this->*operand)());
    result->operators = {*op};
  }
  return result;
}

ExpressionPtr ExpressionParser::sum() {
  return arithmetic({{"+", Operator::kAdd}, {"-", Operator::kSubtract}},
                    &ExpressionParser::concatenation);
}

ExpressionPtr ExpressionParser::concatenation() {
  return arithmetic({{"~", Operator::kConcatenate}}, &ExpressionParser::product);
}

ExpressionPtr ExpressionParser::product() {
  using enum Operator;
  return arithmetic({{"*", kMultiply}, {"/", kDivide}, {"//", kFloorDivide}, {"%", kModulo}},
                    &ExpressionParser::power);
}

ExpressionPtr ExpressionParser::power() {
  return arithmetic({{"**", Operator::kPower}}, &ExpressionParser::filtered);
}

ExpressionPtr ExpressionParser::filtered() {
  ExpressionPtr result = signed_value();
  while (at("|") || at("is")) {
    result = next().text == "|" ? filter(std::move(result)) : test(std::move(result));
  }
  return result;
}

ExpressionPtr ExpressionParser::signed_value() {
  const auto op = accept_operator({{"-", Operator::kSubtract}, {"+", Operator::kAdd}});
  if (!op) return postfix(primary());
  const Level level(depth_, kMaxNesting);
  ExpressionPtr result = node(Kind::kArithmetic, literal(Integer{0}), signed_value());
  result->operators = {*op};
  return result;
}

ExpressionPtr ExpressionParser::filter(ExpressionPtr subject) {
  ExpressionPtr result = node(Kind::kFilter, std::move(subject));
  result->name = read_name();
  if (accept("(")) read_arguments(*result);
  return result;
}

ExpressionPtr ExpressionParser::test(ExpressionPtr subject) {
  const bool negated = accept("not");
  ExpressionPtr result = node(Kind::kTest, std::move(subject));
  result->name = read_name();
  const Token::Kind kind = peek().kind;
  const bool at_variable = kind == kName && !at("else") && !at("or") && !at("and");
  if (accept("(")) {
    read_arguments(*result);
  } else if (at_variable || kind == kString || kind == kInteger || kind == kFloat || at("[") ||
             at("{")) {
    add_operand(*result, postfix(primary()));
  }
  return negated ? node(Kind::kNot, std::move(result)) : std::move(result);
}

void ExpressionParser::read_arguments(Expression& call) {
  while (!at(")")) {
    if (at("*") || at("**")) fail("unpacking arguments with * is not supported");
    if (peek().kind == kName && at("=", 1)) {
      call.keywords.push_back(next().text);
      next();
    } else if (!call.keywords.empty()) {
      fail_expected("a named argument");
    }
    add_operand(call, conditional());
    if (!accept(",")) break;
  }
  expect(")");
}

ExpressionPtr ExpressionParser::postfix(ExpressionPtr owner) {
  while (true) {
    if (accept(".")) {
      owner = attribute(std::move(owner));
    } else if (accept("[")) {
      owner = subscript(std::move(owner));
    } else if (accept("(")) {
      owner = node(Kind::kCall, std::move(owner));
      read_arguments(*owner);
    } else {
      return owner;
    }
  }
}

ExpressionPtr ExpressionParser::attribute(ExpressionPtr owner) {
  if (peek().kind == kInteger) return node(Kind::kItem, std::move(owner), number());
  ExpressionPtr result = node(Kind::kAttribute, std::move(owner));
  result->name = read_name();
  return result;
}

ExpressionPtr ExpressionParser::subscript(ExpressionPtr owner) {
  const auto bound = [&] { return at(":") || at("]") ? literal(None{}) : conditional(); };
  ExpressionPtr result = node(Kind::kItem, std::move(owner), bound());
  if (accept(":")) {
    result->kind = Kind::kSlice;
    add_operand(*result, bound());
    add_operand(*result, accept(":") ? bound() : literal(None{}));
  }
  expect("]");
  return result;
}

ExpressionPtr ExpressionParser::number() {
  const Token& token = next();
  if (token.kind == kFloat) return literal(read_number<double>(token.text));
  return literal(Integer{read_number<uint64_t>(token.text)});
}

ExpressionPtr ExpressionParser::collection(Kind kind, std::string_view closer) {
  ExpressionPtr result = node(kind);
  while (!at(closer)) {
    add_operand(*result, conditional());
    if (kind == Kind::kDict) {
      expect(":");
      add_operand(*result, conditional());
    }
    if (!accept(",")) break;
  }
  expect(closer);
  return result;
}

ExpressionPtr ExpressionParser::primary() {
  if (accept("true") || accept("True")) return literal(true);
  if (accept("false") || accept("False")) return literal(false);
  if (accept("none") || accept("None")) return literal(None{});
  if (peek().kind == kName) return variable();
  if (peek().kind == kInteger || peek().kind == kFloat) return number();
  if (peek().kind == kString) {
    std::string text;
    while (peek().kind == kString) text += next().text;
    return literal(Text(text));
  }
  if (accept("[")) return collection(Kind::kList, "]");
  if (accept("{")) return collection(Kind::kDict, "}");
  if (!accept("(")) fail_expected("a value");
  ExpressionPtr result = at(")") ? node(Kind::kTuple) : tuple(&ExpressionParser::conditional);
  expect(")");
  return result;
}

}  // namespace lockstep::jinja
