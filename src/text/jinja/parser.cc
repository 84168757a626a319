#include "text/jinja/parser.h"

#include <algorithm>

#include "text/jinja/expression_parser.h"
#include "text/jinja/limits.h"

namespace lockstep::jinja {
namespace {

using Kind = Statement::Kind;
using enum Token::Kind;

class Parser {
 public:
  Parser(std::string_view source, int& line) : in_(tokenize(source, line), line), line_(line) {}

  // Reads up to and including the `{%` before one of `ends`, or without any to the end.
  Body body(std::initializer_list<std::string_view> ends) {
    const Level level(depth_, kMaxNesting);
    const int first_line = line_;
    Body statements;
    while (in_.peek().kind != kEnd) {
      const Token& token = in_.next();
      if (token.kind == kOpenTag &&
          std::ranges::any_of(ends, [&](std::string_view end) { return in_.at(end); })) {
        return statements;
      }
      Statement& statement = statements.emplace_back();
      statement.line = token.line;
      if (token.kind == kText) {
        statement.expressions.push_back(in_.literal(Text(token.text)));
      } else if (token.kind == kOpenPrint) {
        statement.expressions.push_back(in_.tuple(&ExpressionParser::conditional));
        in_.expect(kClosePrint, "'}}'");
      } else {
        read_tag(statement);
        close_tag();
      }
    }
    line_ = first_line;
    if (ends.size() > 0) fail("'{}' is missing for the block that starts here", *ends.begin());
    return statements;
  }

 private:
  void close_tag() { in_.expect(kCloseTag, "'%}'"); }

  void read_body(Statement& statement, std::initializer_list<std::string_view> ends) {
    close_tag();
    statement.bodies.push_back(body(ends));
  }

  // A body whose output is a value, which `break` and `continue` cannot leave.
  void read_closed_body(Statement& statement, std::string_view end) {
    const bool in_loop = std::exchange(in_loop_, false);
    read_body(statement, {end});
    in_.next();
    in_loop_ = in_loop;
  }

  void read_tag(Statement& statement) {
    const std::string name = in_.expect(kName, "the name of a tag").text;
    if (name == "if") return read_if(statement);
    if (name == "for") return read_for(statement);
    if (name == "set") return read_set(statement);
    if (name == "macro") return read_macro(statement);
    if (name == "filter") {
      return read_captured(statement, in_.filter(captured()), "endfilter");
    }
    if (name == "generation") {
      statement.kind = Kind::kScope;
      return read_closed_body(statement, "endgeneration");
    }
    if (name.starts_with("end") || name == "else" || name == "elif") fail("unexpected '{}'", name);
    if (name != "break" && name != "continue") fail("the tag '{}' is not supported", name);
    if (!in_loop_) fail("'{}' is outside a loop", name);
    statement.kind = name == "break" ? Kind::kBreak : Kind::kContinue;
  }

  void read_else(Statement& statement, std::string_view end) {
    if (in_.accept("else")) {
      read_body(statement, {end});
    } else {
      statement.bodies.emplace_back();
    }
    in_.expect(end);
  }

  void read_if(Statement& statement) {
    statement.kind = Kind::kIf;
    do {
      statement.expressions.push_back(in_.tuple(&ExpressionParser::disjunction));
      read_body(statement, {"endif", "elif", "else"});
    } while (in_.accept("elif"));
    read_else(statement, "endif");
  }

  void read_for(Statement& statement) {
    statement.kind = Kind::kFor;
    statement.expressions.push_back(in_.tuple(&ExpressionParser::target));
    in_.expect("in");
    statement.expressions.push_back(in_.tuple(&ExpressionParser::disjunction));
    statement.expressions.push_back(in_.accept("if") ? in_.conditional() : nullptr);
    if (in_.at("recursive")) fail("recursive loops are not supported");
    const bool in_loop = std::exchange(in_loop_, true);
    read_body(statement, {"endfor", "else"});
    in_loop_ = in_loop;
    read_else(statement, "endfor");
  }

  void read_set(Statement& statement) {
    statement.kind = Kind::kSet;
    statement.expressions.push_back(in_.tuple(&ExpressionParser::target));
    if (in_.accept("=")) {
      statement.expressions.push_back(in_.tuple(&ExpressionParser::conditional));
    } else {
      read_captured(statement, captured(), "endset");
    }
  }

  ExpressionPtr captured() { return in_.node(Expression::Kind::kCaptured); }

  void read_captured(Statement& statement, ExpressionPtr value, std::string_view end) {
    while (in_.accept("|")) value = in_.filter(std::move(value));
    statement.expressions.push_back(std::move(value));
    read_closed_body(statement, end);
  }

  void read_macro(Statement& statement) {
    statement.kind = Kind::kMacro;
    statement.expressions.push_back(in_.variable());
    in_.expect("(");
    while (!in_.at(")")) {
      statement.expressions.push_back(in_.variable());
      statement.expressions.push_back(in_.accept("=") ? in_.conditional() : nullptr);
      if (!in_.accept(",")) break;
    }
    in_.expect(")");
    read_closed_body(statement, "endmacro");
  }

  ExpressionParser in_;
  int& line_;
  int depth_ = 0;
  bool in_loop_ = false;
};

}  // namespace

Program parse(std::string_view source, int& line) { return {Parser(source, line).body({})}; }

}  // namespace lockstep::jinja
