// A language of byte strings, built from literals, machines and rules that may recur.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>

#include "base/error.h"
#include "grammar/machine.h"

namespace lockstep::grammar {

// A grammar, or a part of one, would take more time or memory than is allowed.
class TooComplex : public Error {
 public:
  using Error::Error;
};

// Immutable. Whatever a matcher has taken of it can still be completed. Recursion stops some
// thousands of parts deep, at a place from which the text can be closed.
class Grammar;

// A language. It belongs to the builder that made it, and may be used any number of times.
enum class Node : int {};

// Time and memory are linear in what is added, whatever the counts of repeats. Any call may fail
// with TooComplex.
class Builder {
 public:
  Builder();
  ~Builder();

  Node literal(std::string_view bytes);
  Node machine(Machine machine);
  Node sequence(std::span<const Node> parts);   // of none: the empty string
  Node choice(std::span<const Node> options);   // of none: nothing. They may overlap
  Node repeat(Node item, int least, int most);  // the item must not accept the empty string

  Node sequence(std::initializer_list<Node> parts) { return sequence(std::span(parts)); }
  Node choice(std::initializer_list<Node> options) { return choice(std::span(options)); }
  Node optional(Node item) { return choice({item, literal("")}); }

  // A rule may be used before it is defined, and within itself, though not before its first byte.
  // Until then it accepts nothing.
  Node declare();
  void define(Node rule, Node body);

  // Leaves out the parts that accept nothing. Null if the root is one. It looks only at what the
  // root reaches, and the builder may be used further.
  std::shared_ptr<const Grammar> finish(Node root);
  bool empty(Node node) { return finish(node) == nullptr; }

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

size_t bytes_held(const Grammar& grammar);

}  // namespace lockstep::grammar
