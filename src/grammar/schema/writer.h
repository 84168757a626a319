// From sets of values to the grammar of their JSON.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <utility>

#include "grammar/schema/listing.h"

namespace lockstep::grammar {

// How the members of an object are written.
struct MemberForm {
  std::function<Node(std::string_view name)> key;
  std::function<Node(const Language& names)> keys;
  // The name is absent for properties that are not declared.
  std::function<Node(Set set, std::optional<std::string_view> name)> value;
  Node separator;
};

class Writer {
 public:
  // For a tool's arguments, what cannot be enforced is left free, and small objects take any order.
  Writer(Builder& builder, Sets& sets, bool arguments);

  // Nothing recurs on the schema: values within are rules, which define_rules() must then fill.
  Node value(const Shapes& shapes);
  Listing members(const Objects& objects, const MemberForm& form);
  void define_rules();

  Node machine(const std::function<Machine()>& make);
  // The result of `exact`. If that fails, `keyword` is blamed, or for arguments `loose` stands in.
  Node enforce(const Value* keyword, const std::function<Node()>& exact,
               const std::function<Node()>& loose);

 private:
  Node rule(Set set);
  Node number(const Numbers& numbers);
  Node string(const Strings& strings);
  Node array(const Arrays& arrays);
  Node distinct_items(const Arrays& arrays);
  Node items(const Arrays& arrays);
  Node extra_member(const Objects& objects, const MemberForm& form);
  Node enclosed(std::string_view brackets, Node members, bool may_be_empty);
  bool afford_any_order(size_t entries);

  Builder& builder_;
  Sets& sets_;
  bool arguments_;
  Node gap_;
  MemberForm json_;
  size_t subsets_ = 0;
  std::map<Set, Node> rules_;
  std::deque<std::pair<Set, Node>> undefined_;
  std::map<std::string, Node> plain_;  // numbers and strings that differ in a few figures only
};

}  // namespace lockstep::grammar
