#include "chat/tools/types.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "grammar/schema/references.h"

namespace lockstep {
namespace {

using Json = nlohmann::json;
using enum ValueType::Kind;

constexpr int kMaxDepth = 64;

const Json* member(const Json& node, const char* key) {
  const auto found = node.find(key);
  return found == node.end() ? nullptr : &*found;
}

std::span<const Json> list(const Json& node, const char* key) {
  const Json* found = member(node, key);
  if (found == nullptr || !found->is_array()) return {};
  return found->get_ref<const Json::array_t&>();
}

unsigned kinds_named(const Json& name) {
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
    if (name.is_string() && name.get_ref<const std::string&>() == known) return kinds;
  }
  return kAny;
}

unsigned stated_kinds(const Json& node) {
  const Json* type = member(node, "type");
  if (type == nullptr) {
    return node.contains("properties") ? kObject : node.contains("items") ? kArray : kAny;
  }
  unsigned kinds = type->is_array() ? 0 : kinds_named(*type);
  for (const Json& name : list(node, "type")) kinds |= kinds_named(name);
  return kinds;
}

// Looks at each node of a schema once.
class SchemaReader {
 public:
  explicit SchemaReader(std::string_view text)
      : root_(Json::parse(text, nullptr, false)), room_(16 * text.size()) {}

  // The parameters of every alternative, together.
  Signature signature() {
    Signature signature;
    std::vector<const Json*> waiting = {&root_};
    std::unordered_set<const Json*> seen;
    while (!waiting.empty()) {
      const Json* node = waiting.back();
      waiting.pop_back();
      if (node == nullptr || !seen.insert(node).second) continue;
      add_parameters(*node, signature);
      waiting.push_back(target(*node));
      for (const char* key : {"allOf", "anyOf", "oneOf"}) {
        for (const Json& part : list(*node, key)) waiting.push_back(&part);
      }
    }
    return signature;
  }

 private:
  void add_parameters(const Json& node, Signature& signature) {
    const auto add = [&](const Json& schema, ValueType& to) {
      const ValueType& type = type_of(schema, 0);
      if (type.kinds != kAny) to.kinds = to.kinds == kAny ? type.kinds : to.kinds | type.kinds;
      for (const std::string& word : type.words) {
        if (!add_word(word, to)) break;
      }
    };
    if (const Json* named = member(node, "properties"); named != nullptr && named->is_object()) {
      for (const auto& [key, schema] : named->items()) add(schema, signature.parameters[key]);
    }
    const Json* others = member(node, "additionalProperties");
    if (others != nullptr && !node.contains("patternProperties")) add(*others, signature.others);
  }

  const Json* target(const Json& node) const {
    const Json* ref = member(node, "$ref");
    if (ref == nullptr || !ref->is_string()) return nullptr;
    const std::string uri = grammar::percent_decoded(ref->get_ref<const std::string&>());
    if (!uri.starts_with('#')) return nullptr;
    try {
      return &root_.at(Json::json_pointer(uri.substr(1)));
    } catch (const Json::exception&) {
      return nullptr;
    }
  }

  const ValueType& type_of(const Json& node, int depth) {
    // While a node is being read it admits anything, which is what ends a cycle.
    const auto [entry, fresh] = types_.try_emplace(&node);
    ValueType& known = entry->second;
    if (!fresh || !node.is_object() || depth > kMaxDepth) return known;

    ValueType type = {.kinds = stated_kinds(node)};
    const auto kinds_of_part = [&](const Json& part) {
      const ValueType& inner = type_of(part, depth + 1);
      for (const std::string& word : inner.words) {
        if (!add_word(word, type)) break;
      }
      return inner.kinds;
    };
    const auto kinds_of_value = [&](const Json& value) {
      if (value.is_string()) add_word(value.get_ref<const std::string&>(), type);
      return kinds_named(value.is_number_integer() ? "integer" : value.type_name());
    };
    const auto one_of = [&](const char* key, const auto& kinds_of) {
      unsigned kinds = 0;
      for (const Json& choice : list(node, key)) kinds |= kinds_of(choice);
      if (kinds != 0) type.kinds &= kinds;
    };
    if (const Json* other = target(node)) type.kinds &= kinds_of_part(*other);
    for (const Json& part : list(node, "allOf")) type.kinds &= kinds_of_part(part);
    one_of("anyOf", kinds_of_part);
    one_of("oneOf", kinds_of_part);
    one_of("enum", kinds_of_value);
    if (const Json* value = member(node, "const")) type.kinds &= kinds_of_value(*value);
    if (const Json* nullable = member(node, "nullable"); nullable != nullptr && *nullable == true) {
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

  Json root_;
  size_t room_;
  std::unordered_map<const Json*, ValueType> types_;
};

}  // namespace

const ValueType& Signature::type(std::string_view key) const {
  const auto found = parameters.find(key);
  return found == parameters.end() ? others : found->second;
}

ToolTypes::ToolTypes(std::span<const Tool> tools) {
  for (const Tool& tool : tools) {
    signatures_.emplace(tool.name, SchemaReader(tool.parameters).signature());
  }
}

const Signature& ToolTypes::signature(std::string_view name) const {
  const auto found = signatures_.find(name);
  return found == signatures_.end() ? undeclared_ : found->second;
}

}  // namespace lockstep
