// Reading a request's JSON, so that every mistake is a 400 that names the field:
//
//   const RequestBody body(exchange.body());
//   for (const Field& message : body.root()["messages"].elements()) message["role"].string();
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/json.h"

namespace lockstep::server {

struct JsonNode;

// A place in a request, which may hold nothing. Null reads as absent. It is valid while the
// RequestBody lives, and so are the strings that it gives.
class Field {
 public:
  bool present() const { return node_ != nullptr; }
  explicit operator bool() const { return present(); }
  const std::string& path() const { return path_; }  // such as "messages[2].content"

  bool is_boolean() const;
  bool is_number() const;
  bool is_string() const;
  bool is_array() const;
  bool is_object() const;
  // Whether it is this very string.
  bool is(std::string_view text) const;

  // An absent field has no members and no elements. One of another type is refused.
  Field operator[](std::string_view key) const;
  std::vector<std::pair<std::string_view, Field>> members() const;  // in order, without the nulls
  std::vector<Field> elements() const;
  size_t size() const;  // of an array
  Field at(size_t index) const;

  // These refuse an absent field.
  const Field& required() const;
  bool boolean() const;
  const std::string& string() const;
  double number(double least, double most) const;
  // 3.0 counts as an integer. One beyond the range of int reads as that end of the range.
  int integer(int least, int most = std::numeric_limits<int>::max()) const;
  // Any integer of 64 bits; a negative one in two's complement.
  uint64_t bits() const;

  std::optional<bool> optional_boolean() const;
  std::optional<int> optional_integer(int least, int most = std::numeric_limits<int>::max()) const;
  bool boolean_or(bool fallback) const { return optional_boolean().value_or(fallback); }
  std::string string_or(std::string_view fallback) const;

  // The value as it came, with its keys in order. Null if absent.
  Json json() const;

  // Throws the 400 "<path> <complaint>", as in refuse("must be a string or an array").
  [[noreturn]] void refuse(std::string_view complaint) const;

 private:
  friend class RequestBody;
  Field(const JsonNode* node, std::string path);

  template <class Type>
  const Type& as(std::string_view type_name) const;

  const JsonNode* node_;
  std::string path_;
};

// Time and memory are linear in the text.
class RequestBody {
 public:
  static constexpr size_t kMaxDepth = 64;

  // Refuses all but a JSON object in UTF-8, without quoting it. Half of a surrogate pair, which
  // JavaScript leaves where it cuts a string, reads as U+FFFD.
  explicit RequestBody(std::string_view text);
  ~RequestBody();

  Field root() const;

 private:
  std::unique_ptr<const JsonNode> root_;
};

}  // namespace lockstep::server
