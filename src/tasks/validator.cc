#include "tasks/validator.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "grammar/text/language.h"

namespace lockstep::tasks {
namespace {

using grammar::Language;
using Json = nlohmann::json;

constexpr int kMaxNesting = 64;      // of a schema or a value
constexpr int kMaxRecursion = 1000;  // of schemas that apply one another

// Keywords, by the form of their values. Any other is an annotation.
constexpr std::array kOneSchema = {
    "additionalProperties", "propertyNames", "items", "contains", "not", "if", "then", "else"};
constexpr std::array kSchemaLists = {"allOf", "anyOf", "oneOf", "prefixItems"};
constexpr std::array kSchemaMaps = {"properties", "patternProperties"};
constexpr std::array kNumbers = {
    "minimum",   "maximum",  "exclusiveMinimum", "exclusiveMaximum", "multipleOf",   "minLength",
    "maxLength", "minItems", "maxItems",         "minProperties",    "maxProperties"};
constexpr std::array kUnsupported = {
    "$dynamicRef",       "$recursiveRef",        "additionalItems", "dependencies",
    "dependentRequired", "dependentSchemas",     "minContains",     "maxContains",
    "unevaluatedItems",  "unevaluatedProperties"};
constexpr std::array kTypes = {"null", "boolean", "integer", "number", "string", "array", "object"};

bool among(const auto& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

bool nests_within(const Json& value, int depth) {
  const auto within = [&](const Json& item) { return nests_within(item, depth - 1); };
  return !value.is_structured() || (depth > 0 && std::all_of(value.begin(), value.end(), within));
}

const std::string& text_of(const Json& value) { return value.get_ref<const std::string&>(); }

// Null if the keyword is absent.
const Json* member(const Json& schema, const std::string& keyword) {
  const auto found = schema.find(keyword);
  return found == schema.end() ? nullptr : &*found;
}

// These take an array's or an object's members, or any other value as its own only member.
bool every(const Json& items, const auto& holds) {
  return std::all_of(items.begin(), items.end(), holds);
}
bool some(const Json& items, const auto& holds) {
  return std::any_of(items.begin(), items.end(), holds);
}

bool is_well_formed(const std::string& keyword, const Json& value) {
  if (among(kOneSchema, keyword)) return value.is_object() || value.is_boolean();
  if (among(kSchemaLists, keyword) || keyword == "enum") return value.is_array();
  if (among(kSchemaMaps, keyword)) return value.is_object();
  if (among(kNumbers, keyword)) return value.is_number() && (keyword != "multipleOf" || value > 0);
  if (keyword == "$ref" || keyword == "pattern" || keyword == "format") return value.is_string();
  if (keyword == "uniqueItems") return value.is_boolean();
  if (keyword == "required")
    return value.is_array() && every(value, [](const Json& name) { return name.is_string(); });
  const auto is_type = [](const Json& name) {
    return name.is_string() && among(kTypes, text_of(name));
  };
  return keyword != "type" || (!value.empty() && !value.is_object() && every(value, is_type));
}

// What the strings in a schema stand for.
struct Meanings {
  std::map<std::string, const Json*> references;
  std::map<std::string, Language> patterns;
  std::map<std::string, Language> formats;  // those that are known
};

const Json& resolve(const Json& root, const std::string& reference) {
  try {
    if (reference.starts_with('#')) return root.at(Json::json_pointer(reference.substr(1)));
  } catch (const Json::exception&) {
    fail("the schema's $ref {:?} leads nowhere", reference);
  }
  fail("the schema's $ref {:?} is outside it", reference);
}

// Adds the schemas that the keyword applies to `pending`.
void study_keyword(const Json& root, const std::string& keyword, const Json& value,
                   Meanings& meanings, std::vector<const Json*>& pending) {
  if (among(kUnsupported, keyword)) fail("the schema's {} cannot be checked", keyword);
  if (!is_well_formed(keyword, value)) fail("the schema's {} has a wrong value", keyword);
  const auto add_pattern = [&](const std::string& pattern) {
    if (!meanings.patterns.contains(pattern))
      meanings.patterns.emplace(pattern, Language::matching(pattern));
  };
  if (among(kOneSchema, keyword)) pending.push_back(&value);
  if (among(kSchemaLists, keyword) || among(kSchemaMaps, keyword)) {
    for (const auto& [key, schema] : value.items()) {
      pending.push_back(&schema);
      if (keyword == "patternProperties") add_pattern(key);
    }
  } else if (keyword == "$ref") {
    pending.push_back(meanings.references[text_of(value)] = &resolve(root, text_of(value)));
  } else if (keyword == "pattern") {
    add_pattern(text_of(value));
  } else if (keyword == "format" && !meanings.formats.contains(text_of(value))) {
    if (const auto format = Language::format(text_of(value)))
      meanings.formats.emplace(text_of(value), *format);
  }
}

Meanings study(const Json& root) {
  Meanings meanings;
  std::set<const Json*> seen;
  for (std::vector<const Json*> pending = {&root}; !pending.empty();) {
    const Json& schema = *pending.back();
    pending.pop_back();
    if (schema.is_boolean() || !seen.insert(&schema).second) continue;
    if (!schema.is_object()) fail("a schema must be an object or a boolean");
    for (const auto& [keyword, value] : schema.items())
      study_keyword(root, keyword, value, meanings, pending);
  }
  return meanings;
}

bool has_type(const Json& value, const Json& type) {
  if (type != "integer") return type == value.type_name();
  return value.is_number() && std::trunc(value.get<double>()) == value.get<double>();
}

bool within(const Json& schema, const char* least, const char* most, const Json& number) {
  return number >= schema.value(least, number) && number <= schema.value(most, number);
}

bool number_holds(const Json& schema, const Json& value) {
  if (const Json* least = member(schema, "exclusiveMinimum"); least && value <= *least)
    return false;
  if (const Json* most = member(schema, "exclusiveMaximum"); most && value >= *most) return false;
  if (const Json* step = member(schema, "multipleOf")) {
    // A decimal step such as 0.1 is not exact in binary.
    const double slack = step->is_number_float() ? std::abs(value.get<double>()) * 1e-15 : 0;
    if (std::abs(std::remainder(value.get<double>(), step->get<double>())) > slack) return false;
  }
  return within(schema, "minimum", "maximum", value);
}

// The check of one document. Each schema meets each value once, however many ways lead there.
class Check {
 public:
  explicit Check(const Meanings& meanings) : meanings_(meanings) {}

  bool holds(const Json& schema, const Json& value) {
    if (schema.is_boolean()) return schema.get<bool>();
    // A schema that comes back to itself on the same value finds false.
    const auto [known, fresh] = known_.try_emplace({&schema, &value}, false);
    if (!fresh) return known->second;
    if (++depth_ > kMaxRecursion) fail("the schema's references go over {} deep", kMaxRecursion);
    known->second = own_keywords_hold(schema, value) && combinations_hold(schema, value);
    --depth_;
    return known->second;
  }

 private:
  bool own_keywords_hold(const Json& schema, const Json& value) {
    const auto is_type = [&](const Json& type) { return has_type(value, type); };
    const auto is_equal = [&](const Json& other) { return value == other; };
    if (const Json* types = member(schema, "type"); types && !some(*types, is_type)) return false;
    if (const Json* values = member(schema, "enum"); values && !some(*values, is_equal))
      return false;
    if (const Json* only = member(schema, "const"); only && value != *only) return false;
    if (value.is_number()) return number_holds(schema, value);
    if (value.is_string()) return string_holds(schema, text_of(value));
    if (value.is_array()) return array_holds(schema, value);
    return !value.is_object() || object_holds(schema, value);
  }

  bool combinations_hold(const Json& schema, const Json& value) {
    const auto met = [&](const Json& other) { return holds(other, value); };
    if (const Json* name = member(schema, "$ref");
        name && !met(*meanings_.references.at(text_of(*name))))
      return false;
    if (const Json* all = member(schema, "allOf"); all && !every(*all, met)) return false;
    if (const Json* any = member(schema, "anyOf"); any && !some(*any, met)) return false;
    if (const Json* one = member(schema, "oneOf");
        one && std::count_if(one->begin(), one->end(), met) != 1)
      return false;
    if (const Json* other = member(schema, "not"); other && met(*other)) return false;
    const Json* condition = member(schema, "if");
    return condition == nullptr || applies(schema, met(*condition) ? "then" : "else", value);
  }

  bool string_holds(const Json& schema, const std::string& text) const {
    if (const Json* pattern = member(schema, "pattern");
        pattern && !meanings_.patterns.at(text_of(*pattern)).contains(text))
      return false;
    const auto format = meanings_.formats.find(schema.value("format", ""));
    if (format != meanings_.formats.end() && !format->second.contains(text)) return false;
    const auto characters = std::ranges::count_if(text, [](char c) { return (c & 0xC0) != 0x80; });
    return within(schema, "minLength", "maxLength", characters);
  }

  bool array_holds(const Json& schema, const Json& array) {
    const Json* prefix = member(schema, "prefixItems");
    for (size_t index = 0; index < array.size(); ++index) {
      const bool listed = prefix != nullptr && index < prefix->size();
      if (!(listed ? holds((*prefix)[index], array[index])
                   : applies(schema, "items", array[index])))
        return false;
    }
    const Json* wanted = member(schema, "contains");
    if (wanted && !some(array, [&](const Json& item) { return holds(*wanted, item); }))
      return false;
    if (schema.value("uniqueItems", false) &&
        std::set<Json>(array.begin(), array.end()).size() < array.size())
      return false;
    return within(schema, "minItems", "maxItems", array.size());
  }

  bool object_holds(const Json& schema, const Json& object) {
    const auto has = [&](const Json& name) { return object.contains(text_of(name)); };
    if (const Json* names = member(schema, "required"); names && !every(*names, has)) return false;
    for (const auto& [name, value] : object.items()) {
      if (!applies(schema, "propertyNames", *names_.emplace(name).first) ||
          !property_holds(schema, name, value))
        return false;
    }
    return within(schema, "minProperties", "maxProperties", object.size());
  }

  bool property_holds(const Json& schema, const std::string& name, const Json& value) {
    const Json* properties = member(schema, "properties");
    bool declared = properties != nullptr && properties->contains(name);
    if (declared && !applies(*properties, name, value)) return false;
    if (const Json* patterns = member(schema, "patternProperties")) {
      for (const auto& [pattern, other] : patterns->items()) {
        if (!meanings_.patterns.at(pattern).contains(name)) continue;
        if (!holds(other, value)) return false;
        declared = true;
      }
    }
    return declared || applies(schema, "additionalProperties", value);
  }

  // Whether the schema under this key, if there is one, holds.
  bool applies(const Json& parent, const std::string& key, const Json& value) {
    const Json* schema = member(parent, key);
    return schema == nullptr || holds(*schema, value);
  }

  const Meanings& meanings_;
  std::map<std::pair<const Json*, const Json*>, bool> known_;
  std::set<Json> names_;  // of properties, as values whose addresses last
  int depth_ = 0;
};

}  // namespace

struct Validator::Schema {
  Json root;
  Meanings meanings;
};

Validator::Validator(std::string_view schema) {
  auto made = std::make_shared<Schema>();
  made->root = Json::parse(schema, nullptr, false);
  if (!nests_within(made->root, kMaxNesting)) fail("the schema nests over {} deep", kMaxNesting);
  made->meanings = study(made->root);
  schema_ = std::move(made);
}

bool Validator::accepts(std::string_view text) const {
  const Json value = Json::parse(text, nullptr, false);
  return !value.is_discarded() && nests_within(value, kMaxNesting) &&
         Check(schema_->meanings).holds(schema_->root, value);
}

}  // namespace lockstep::tasks
