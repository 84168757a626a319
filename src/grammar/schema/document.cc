#include "grammar/schema/document.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace lockstep::grammar {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxBytes = 1 << 20;
constexpr size_t kMaxValues = 50'000;
constexpr size_t kMaxDepth = 128;
constexpr size_t kMaxShown = 200;

std::string_view key_of(const Value* value) { return value->key; }

// Fit for a message: short, and on one line.
std::string shown(std::string_view text) {
  if (text.size() <= kMaxShown) return json_string(text);
  return json_string(fmt::format("...{}", text.substr(text.size() - kMaxShown)));
}

// Made from its end, and no further than shown() needs.
std::string pointer_to(const Value& value) {
  std::string reversed;
  for (const Value* at = &value; at->parent; at = at->parent) {
    for (auto byte = at->key.rbegin(); byte != at->key.rend() && reversed.size() <= kMaxShown;
         ++byte) {
      reversed += *byte == '~' ? "0~" : *byte == '/' ? "1~" : std::string(1, *byte);
    }
    if (reversed.size() > kMaxShown) break;
    reversed += '/';
  }
  return '#' + std::string(reversed.rbegin(), reversed.rend());
}

class Parser final : public nlohmann::json_sax<Json> {
 public:
  std::deque<Value> take() { return std::move(values_); }

  bool null() override { return add(Kind::kNull, "null"); }
  bool boolean(bool value) override { return add(Kind::kBoolean, value ? "true" : "false"); }
  bool string(std::string& value) override { return add(Kind::kString, std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return open(Kind::kObject); }
  bool start_array(size_t /*size*/) override { return open(Kind::kArray); }

  bool number_integer(int64_t value) override {
    return add(Kind::kNumber, std::to_string(value), value);
  }
  bool number_unsigned(uint64_t value) override {
    return add(Kind::kNumber, std::to_string(value), value);
  }
  bool number_float(double value, const std::string& digits) override {
    return add(Kind::kNumber, digits, value);
  }

  bool key(std::string& key) override {
    key_ = std::move(key);
    return true;
  }

  bool end_array() override {
    open_.pop_back();
    return true;
  }

  bool end_object() override {
    std::vector<const Value*>& sorted = open_.back()->by_key = open_.back()->members;
    std::ranges::sort(sorted, {}, key_of);
    if (const auto twice = std::ranges::adjacent_find(sorted, {}, key_of); twice != sorted.end()) {
      fail("the schema gives {} twice", shown(pointer_to(**twice)));
    }
    return end_array();
  }

  bool parse_error(size_t position, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    fail("the schema is not valid JSON at byte {}", position);
  }

 private:
  bool add(Kind kind, std::string text, long double number = 0) {
    if (values_.size() == kMaxValues) fail("the schema holds more than {} values", kMaxValues);
    Value& value = values_.emplace_back(Value{kind, std::move(text), number});
    if (open_.empty()) return true;
    Value& parent = *open_.back();
    value.parent = &parent;
    value.key = parent.kind == Kind::kArray ? std::to_string(parent.members.size()) : key_;
    parent.members.push_back(&value);
    return true;
  }

  bool open(Kind kind) {
    if (open_.size() == kMaxDepth) fail("the schema nests more than {} deep", kMaxDepth);
    add(kind, "");
    open_.push_back(&values_.back());
    return true;
  }

  std::deque<Value> values_;
  std::vector<Value*> open_;
  std::string key_;
};

}  // namespace

const Value* Value::find(std::string_view name) const {
  const auto found = std::ranges::lower_bound(by_key, name, {}, key_of);
  return found != by_key.end() && (*found)->key == name ? *found : nullptr;
}

std::deque<Value> parse_document(std::string_view text) {
  if (text.size() > kMaxBytes) fail("the schema is longer than {} bytes", kMaxBytes);
  Parser parser;
  Json::sax_parse(text, &parser);
  return parser.take();
}

std::string json_string(std::string_view text, bool ascii_only) {
  return Json(text).dump(-1, ' ', ascii_only, Json::error_handler_t::ignore);
}

Refusal::Refusal(const Value& keyword, std::string_view why)
    : Error(fmt::format("the schema's {} at {} cannot be enforced: {}", shown(keyword.key),
                        shown(pointer_to(keyword)), why)) {}

}  // namespace lockstep::grammar
