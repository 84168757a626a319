// Writing JSON, on one line and always in valid UTF-8:
//
//   JsonObject usage = {{"input_tokens", 7}, {"details", JsonObject{{"cached", 0}}}};
//   usage.add("tier", nullptr);
//   exchange.respond(200, kJsonType, usage.text());
#pragma once

#include <concepts>
#include <cstddef>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace lockstep::server {

inline constexpr std::string_view kJsonType = "application/json";

class JsonObject;
class JsonArray;

// One value, already written. Its constructors are implicit so that a document reads like one.
class Json {
 public:
  Json(std::nullptr_t = nullptr) : text_("null") {}
  Json(bool value) : text_(value ? "true" : "false") {}
  template <std::integral Integer>
  Json(Integer value) : text_(std::to_string(value)) {}
  // The shortest digits that read back as the value. Null unless it is finite.
  Json(double value);
  // Bytes that are not UTF-8 become U+FFFD.
  Json(std::string_view text);
  Json(const std::string& text) : Json(std::string_view(text)) {}
  Json(const char* text) : Json(std::string_view(text)) {}
  Json(const JsonObject& object);
  Json(const JsonArray& array);
  template <class Value>
  Json(const std::optional<Value>& value) : Json(value ? Json(*value) : Json()) {}

  // Text that is JSON already.
  static Json verbatim(std::string text) {
    Json json;
    json.text_ = std::move(text);
    return json;
  }

  const std::string& text() const { return text_; }

 private:
  std::string text_;
};

// Members keep their order. Adding a key twice writes it twice.
class JsonObject {
 public:
  JsonObject() = default;
  JsonObject(std::initializer_list<std::pair<std::string_view, Json>> members);

  JsonObject& add(std::string_view key, const Json& value);
  std::string text() const { return '{' + members_ + '}'; }

 private:
  std::string members_;
};

class JsonArray {
 public:
  JsonArray() = default;
  JsonArray(std::initializer_list<Json> elements);
  // Of any range whose elements convert to Json.
  template <class Range>
  static JsonArray of(const Range& range) {
    JsonArray array;
    for (const auto& element : range) array.add(element);
    return array;
  }

  JsonArray& add(const Json& value);
  bool empty() const { return elements_.empty(); }
  std::string text() const { return '[' + elements_ + ']'; }

 private:
  std::string elements_;
};

// What Json writes for these bytes, before it escapes them.
std::string to_valid_utf8(std::string_view bytes);

}  // namespace lockstep::server
