#include "text/jinja/interpreter.h"

#include <deque>

#include "text/jinja/builtins.h"
#include "text/jinja/limits.h"
#include "text/jinja/print.h"

namespace lockstep::jinja {
namespace {

// Only the code that opens a scope owns it, so a scope never outlives its parent.
struct Scope : std::enable_shared_from_this<Scope> {
  const Scope* parent = nullptr;
  std::map<std::string_view, Value> variables;
  Text captured;
};

std::shared_ptr<Scope> open_scope(const Scope* parent) {
  spend_steps(4);
  auto scope = std::make_shared<Scope>();
  scope->parent = parent;
  return scope;
}

enum class Flow { kNext, kBreak, kContinue };

class Interpreter {
 public:
  explicit Interpreter(int& line) : line_(line) {}

  Text run(const Program& program, const Dict& variables) {
    const auto globals = open_scope(nullptr);
    globals->variables["namespace"] =
        Function{[this](const Arguments& arguments) { return make_namespace(arguments); }};
    for (const auto& [name, value] : variables.entries()) {
      globals->variables[name.text().view()] = value;
    }
    return capture(program.body, *globals);
  }

 private:
  Text capture(const Body& body, const Scope& parent) {
    Text out;
    execute(body, *open_scope(&parent), out);
    return out;
  }

  Flow execute(const Body& body, Scope& scope, Text& out) {
    const Level level(depth_, kMaxRecursion);
    for (const Statement& statement : body) {
      line_ = statement.line;
      spend_steps();
      if (const Flow flow = execute(statement, scope, out); flow != Flow::kNext) return flow;
    }
    return Flow::kNext;
  }

  Flow execute(const Statement& statement, Scope& scope, Text& out) {
    using enum Statement::Kind;
    switch (statement.kind) {
      case kPrint:
        out.append(to_text(value_of(statement, scope)));
        break;
      case kSet:
        assign(*statement.expressions[0], value_of(statement, scope), scope);
        break;
      case kIf:
        return execute(chosen_branch(statement, scope), scope, out);
      case kFor:
        return execute_for(statement, scope, out);
      case kMacro:
        assign(*statement.expressions[0], make_macro(statement, scope), scope);
        break;
      case kScope:
        return execute(statement.bodies[0], *open_scope(&scope), out);
      case kBreak:
        return Flow::kBreak;
      case kContinue:
        return Flow::kContinue;
    }
    return Flow::kNext;
  }

  Value value_of(const Statement& statement, Scope& scope) {
    if (!statement.bodies.empty()) scope.captured = capture(statement.bodies[0], scope);
    return evaluate(*statement.expressions.back(), scope);
  }

  const Body& chosen_branch(const Statement& statement, const Scope& scope) {
    for (size_t i = 0; i < statement.expressions.size(); ++i) {
      if (evaluate(*statement.expressions[i], scope).truthy()) return statement.bodies[i];
    }
    return statement.bodies.back();
  }

  List loop_items(const Statement& loop, const Scope& scope) {
    List items = evaluate(*loop.expressions[1], scope).items();
    if (!loop.expressions[2]) return items;
    List chosen;
    const auto inner = open_scope(&scope);
    // By index: the condition may extend the buffer that the items are on.
    for (size_t i = 0; i < items.size(); ++i) {
      assign(*loop.expressions[0], items[i], *inner);
      if (evaluate(*loop.expressions[2], *inner).truthy()) chosen.append(items[i]);
    }
    return chosen;
  }

  Flow execute_for(const Statement& loop, const Scope& scope, Text& out) {
    const List items = loop_items(loop, scope);
    if (items.empty()) return execute(loop.bodies[1], *open_scope(&scope), out);
    for (size_t i = 0; i < items.size(); ++i) {
      line_ = loop.line;
      const auto inner = open_scope(&scope);
      inner->variables["loop"] = Loop{items, i};
      assign(*loop.expressions[0], items[i], *inner);
      if (execute(loop.bodies[0], *inner, out) == Flow::kBreak) break;
    }
    return Flow::kNext;
  }

  void assign(const Expression& target, const Value& value, Scope& scope) {
    spend_steps();
    if (target.kind == Expression::Kind::kVariable) {
      const bool is_new = scope.variables.insert_or_assign(target.name.view(), value).second;
      if (is_new) spend_memory(kMapNodeBytes + sizeof(std::string_view) + sizeof(Value));
    } else if (target.kind == Expression::Kind::kAttribute) {
      const Value owner = evaluate(*target.operands[0], scope);
      if (!owner.is<Namespace*>()) owner.fail_expected("a namespace to assign to");
      (*owner.get<Namespace*>())->set(target.name.view(), value);
    } else {
      const List items = value.items();
      if (items.size() != target.operands.size()) {
        fail("cannot unpack {} values into {} names", items.size(), target.operands.size());
      }
      for (size_t i = 0; i < items.size(); ++i) assign(*target.operands[i], items[i], scope);
    }
  }

  Value make_namespace(const Arguments& arguments) {
    spend_memory(sizeof(Namespace));
    Namespace& space = namespaces_.emplace_back();
    const Dict members = make_dict(arguments);
    for (const auto& [name, value] : members.entries()) space.set(name.text().view(), value);
    return &space;
  }

  Value make_macro(const Statement& macro, Scope& scope) {
    return Function{[this, &macro, home = scope.weak_from_this()](const Arguments& arguments) {
      const auto parent = home.lock();
      if (!parent) fail("a macro is called after the end of the block that defines it");
      return call_macro(macro, *parent, arguments);
    }};
  }

  Value call_macro(const Statement& macro, const Scope& parent, const Arguments& arguments) {
    std::vector<std::string_view> names;
    for (size_t i = 1; i < macro.expressions.size(); i += 2) {
      names.push_back(macro.expressions[i]->name.view());
    }
    std::vector<Value> values(names.size());
    spend_memory(values.size() * sizeof(Value));
    arguments.bind_into(names, values);

    const int line = line_;
    const auto scope = open_scope(&parent);
    for (size_t i = 0; i < names.size(); ++i) {
      const Expression& parameter = *macro.expressions[(2 * i) + 1];
      const ExpressionPtr& fallback = macro.expressions[(2 * i) + 2];
      if (!values[i].is_given()) {
        values[i] = fallback ? evaluate(*fallback, *scope) : Undefined{parameter.name};
      }
      assign(parameter, values[i], *scope);
    }
    Text out;
    execute(macro.bodies[0], *scope, out);
    line_ = line;
    return out;
  }

  static Value look_up(const Text& name, const Scope& innermost) {
    for (const Scope* scope = &innermost; scope; scope = scope->parent) {
      spend_steps();
      const auto found = scope->variables.find(name.view());
      if (found != scope->variables.end()) return found->second;
    }
    return find_global(name.view()).value_or(Undefined{name});
  }

  Value evaluate(const Expression& expression, const Scope& scope) {
    const Level level(depth_, kMaxRecursion);
    line_ = expression.line;
    spend_steps();
    const auto operand = [&](size_t index) { return evaluate(*expression.operands[index], scope); };
    using enum Expression::Kind;
    switch (expression.kind) {
      case kLiteral:
        return expression.literal;
      case kVariable:
        return look_up(expression.name, scope);
      case kCaptured:
        return scope.captured;
      case kAttribute:
        return get_attribute(operand(0), expression.name);
      case kNot:
        return !operand(0).truthy();
      case kAnd:
      case kOr: {
        Value left = operand(0);
        return left.truthy() == (expression.kind == kOr) ? std::move(left) : operand(1);
      }
      case kConditional:
        return operand(operand(1).truthy() ? 0 : 2);
      case kComparison:
        return evaluate_chain(expression, scope);
      default:
        return combine(expression, evaluate_operands(expression, scope));
    }
  }

  bool evaluate_chain(const Expression& chain, const Scope& scope) {
    Value left = evaluate(*chain.operands[0], scope);
    for (size_t i = 0; i < chain.operators.size(); ++i) {
      Value right = evaluate(*chain.operands[i + 1], scope);
      if (!operate(chain.operators[i], left, right).truthy()) return false;
      left = std::move(right);
    }
    return true;
  }

  std::vector<Value> evaluate_operands(const Expression& expression, const Scope& scope) {
    std::vector<Value> values;
    spend_memory(expression.operands.size() * sizeof(Value));
    values.reserve(expression.operands.size());
    for (const ExpressionPtr& operand : expression.operands) {
      values.push_back(evaluate(*operand, scope));
    }
    line_ = expression.line;
    return values;
  }

  // The expressions that need all their operands.
  static Value combine(const Expression& expression, const std::vector<Value>& values) {
    using enum Expression::Kind;
    switch (expression.kind) {
      case kArithmetic:
        return operate(expression.operators[0], values[0], values[1]);
      case kItem:
        return get_item(values[0], values[1]);
      case kSlice:
        return get_slice(values[0], values[1], values[2], values[3]);
      case kFilter:
        return apply_filter(expression.name.view(), values[0], arguments_of(expression, values));
      case kTest:
        return apply_test(expression.name.view(), values[0], arguments_of(expression, values));
      case kCall:
        if (!values[0].function()) fail("cannot call {}", values[0].describe());
        return values[0].function()->call(arguments_of(expression, values));
      case kDict: {
        std::vector<Dict::Entry> entries;
        for (size_t i = 0; i < values.size(); i += 2)
          entries.emplace_back(values[i], values[i + 1]);
        return Dict(std::move(entries));
      }
      default: {
        List list;
        for (const Value& value : values) list.append(value);
        return list.as_tuple(expression.kind == kTuple);
      }
    }
  }

  static Arguments arguments_of(const Expression& call, const std::vector<Value>& values) {
    auto value = values.end() - static_cast<std::ptrdiff_t>(call.keywords.size());
    Arguments arguments{{values.begin() + 1, value}};
    for (const std::string& keyword : call.keywords)
      arguments.named.emplace_back(keyword, *value++);
    return arguments;
  }

  int& line_;
  int depth_ = 0;
  std::deque<Namespace> namespaces_;
};

}  // namespace

Text interpret(const Program& program, const Dict& variables, int& line) {
  return Interpreter(line).run(program, variables);
}

}  // namespace lockstep::jinja
