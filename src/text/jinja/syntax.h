// A parsed template.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "text/jinja/operators.h"

namespace lockstep::jinja {

struct Expression;
using ExpressionPtr = std::unique_ptr<Expression>;

struct Expression {
  // Each kind with its operands.
  enum class Kind {
    kLiteral,
    kVariable,
    kCaptured,     // What the body of a `set` or `filter` block wrote.
    kList,         // The items.
    kTuple,        // The items.
    kDict,         // Key, value, key, value, ...
    kAttribute,    // The owner.
    kItem,         // The owner and the key.
    kSlice,        // The owner, start, stop and step.
    kCall,         // The function, then its arguments.
    kFilter,       // The subject, then the arguments.
    kTest,         // The subject, then the arguments.
    kNot,          // One.
    kAnd,          // Two.
    kOr,           // Two.
    kArithmetic,   // Two, and one operator.
    kComparison,   // A chain such as `a < b <= c`, with an operator between each two.
    kConditional,  // The value, the condition and the alternative.
  };

  Kind kind = Kind::kLiteral;
  int line = 0;
  int depth = 1;
  Value literal;
  Text name;  // Of a variable, an attribute, a filter or a test.
  std::vector<ExpressionPtr> operands;
  std::vector<Operator> operators;
  std::vector<std::string> keywords;  // The names of a call's last arguments.
};

struct Statement;
using Body = std::vector<Statement>;

struct Statement {
  // Each kind with its expressions and bodies. A target is a variable, a tuple of targets, or an
  // attribute of a namespace.
  enum class Kind {
    kPrint,  // The value. With a body, the value is made from what that wrote.
    kSet,    // The target and the value; a body as for kPrint.
    kIf,     // The conditions; a body for each, and one more for `else`.
    kFor,    // The target, the items and a condition or null; the body, and one for `else`.
    kMacro,  // Its name, then each parameter's name and its default or null; the body.
    kScope,  // The body.
    kBreak,
    kContinue,
  };

  Kind kind = Kind::kPrint;
  int line = 0;
  std::vector<ExpressionPtr> expressions;
  std::vector<Body> bodies;
};

struct Program {
  Body body;
};

}  // namespace lockstep::jinja
