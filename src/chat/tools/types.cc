#include "chat/tools/types.h"

#include <algorithm>
#include <array>
#include <deque>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "grammar/schema/references.h"

namespace lockstep {
namespace {

using grammar::Value;
using enum ValueType::Kind;

constexpr int kMaxDepth = 64;

std::span<const Value* const> members(const Value& node, const char* key, Value::Kind kind) {
  const Value* found = node.find(key);
  if (found == nullptr || found->kind != kind) return {};
  return found->members;
}

std::span<const Value* const> list(const Value& node, const char* key) {
  return members(node, key, Value::Kind::kArray);
}

unsigned kinds_of_constant(const Value& value) {
  constexpr std::array<unsigned, 6> kByKind = {kNull, kBoolean, kInteger, kString, kArray, kObject};
  const bool fraction =
      value.kind == Value::Kind::kNumber && value.text.find_first_of(".eE") != std::string::npos;
  return kByKind[static_cast<size_t>(value.kind)] | (fraction ? kFraction : 0);
}

unsigned kinds_named(const Value& name) {
  static constexpr auto kNames = std::to_array<std::pair<std::string_view, unsigned>>({
      {"null", kNull},
      {"boolean", kBoolean},
      {"integer", kInteger},
      {"number", kInteger | kFraction},
      {"string", kString},
      {"array", kArray},
      {"object", kObject},
  });
  for (const auto& [known, kinds] : kNames) {
    if (name.kind == Value::Kind::kString && name.text == known) return kinds;
  }
  return kAny;
}

unsigned stated_kinds(const Value& node) {
  const Value* type = node.find("type");
  if (type == nullptr) {
    return node.find("properties") ? kObject : node.find("items") ? kArray : kAny;
  }
  unsigned kinds = type->kind == Value::Kind::kArray ? 0 : kinds_named(*type);
  for (const Value* name : list(node, "type")) kinds |= kinds_named(*name);
  return kinds;
}

// Looks at each node of a schema once. It reads the text and its references as a grammar does.
class SchemaReader {
 public:
  explicit SchemaReader(std::string_view text)
      : document_(grammar::parse_document(text)), references_(document_), room_(16 * text.size()) {}

  // The parameters of every alternative, together.
  Signature signature() {
    Signature signature;
    std::vector<const Value*> waiting = {&document_.front()};
    std::unordered_set<const Value*> seen;
    while (!waiting.empty()) {
      const Value* node = waiting.back();
      waiting.pop_back();
      if (node == nullptr || !seen.insert(node).second) continue;
      add_parameters(*node, signature);
      waiting.push_back(target(*node));
      for (const char* key : {"allOf", "anyOf", "oneOf"}) {
        for (const Value* part : list(*node, key)) waiting.push_back(part);
      }
    }
    return signature;
  }

 private:
  void add_parameters(const Value& node, Signature& signature) {
    const auto add = [&](const Value& schema, ValueType& to) {
      const ValueType& type = type_of(schema, 0);
      if (type.kinds != kAny) to.kinds = to.kinds == kAny ? type.kinds : to.kinds | type.kinds;
      for (const std::string& word : type.words) {
        if (!add_word(word, to)) break;
      }
    };
    for (const Value* schema : members(node, "properties", Value::Kind::kObject)) {
      add(*schema, signature.parameters[schema->key]);
    }
    const Value* others = node.find("additionalProperties");
    if (others != nullptr && !node.find("patternProperties")) add(*others, signature.others);
  }

  const Value* target(const Value& node) const {
    const Value* reference = node.find("$ref");
    return reference != nullptr ? references_.target(*reference) : nullptr;
  }

  const ValueType& type_of(const Value& node, int depth) {
    // While a node is being read it admits anything, which is what ends a cycle.
    const auto [entry, fresh] = types_.try_emplace(&node);
    ValueType& known = entry->second;
    if (!fresh || node.kind != Value::Kind::kObject || depth > kMaxDepth) return known;

    ValueType type = {.kinds = stated_kinds(node)};
    const auto kinds_of_part = [&](const Value& part) {
      const ValueType& inner = type_of(part, depth + 1);
      for (const std::string& word : inner.words) {
        if (!add_word(word, type)) break;
      }
      return inner.kinds;
    };
    const auto kinds_of_value = [&](const Value& value) {
      if (value.kind == Value::Kind::kString) add_word(value.text, type);
      return kinds_of_constant(value);
    };
    const auto one_of = [&](const char* key, const auto& kinds_of) {
      unsigned kinds = 0;
      for (const Value* choice : list(node, key)) kinds |= kinds_of(*choice);
      if (kinds != 0) type.kinds &= kinds;
    };
    if (const Value* other = target(node)) type.kinds &= kinds_of_part(*other);
    for (const Value* part : list(node, "allOf")) type.kinds &= kinds_of_part(*part);
    one_of("anyOf", kinds_of_part);
    one_of("oneOf", kinds_of_part);
    one_of("enum", kinds_of_value);
    if (const Value* value = node.find("const")) type.kinds &= kinds_of_value(*value);
    if (const Value* nullable = node.find("nullable"); nullable != nullptr && nullable->is_true()) {
      type.kinds |= kNull;
    }
    if (type.kinds == 0) type.kinds = kAny;
    return known = std::move(type);
  }

  // References could multiply the words, so all the copies share one allowance.
  bool add_word(const std::string& word, ValueType& to) {
    const size_t cost = sizeof(std::string) + word.size();
    if (cost > room_) return false;
    room_ -= cost;
    to.words.push_back(word);
    return true;
  }

  std::deque<Value> document_;
  grammar::References references_;
  size_t room_;
  std::unordered_map<const Value*, ValueType> types_;
};

}  // namespace

const ValueType& Signature::type(std::string_view key) const {
  const auto found = parameters.find(key);
  return found == parameters.end() ? others : found->second;
}

ToolTypes::ToolTypes(std::span<const Tool> tools) {
  for (const Tool& tool : tools) {
    try {
      signatures_.emplace(tool.name, SchemaReader(tool.parameters).signature());
    } catch (const Error&) {  // no grammar follows it either
      signatures_.emplace(tool.name, Signature());
    }
  }
}

const Signature& ToolTypes::signature(std::string_view name) const {
  const auto found = signatures_.find(name);
  return found == signatures_.end() ? undeclared_ : found->second;
}

}  // namespace lockstep
