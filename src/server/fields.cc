#include "server/fields.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <variant>

#include "server/api_error.h"

namespace lockstep::server {

// An object is a plain list: it keeps the client's order and is built in linear time, and a
// translator looks up only a fixed number of keys in it.
struct JsonNode {
  struct Member;
  using Array = std::vector<JsonNode>;
  using Object = std::vector<Member>;

  std::variant<std::nullptr_t, bool, int64_t, uint64_t, double, std::string, Array, Object> value;
};

struct JsonNode::Member {
  std::string key;
  JsonNode node;
};

namespace {

using Array = JsonNode::Array;
using Object = JsonNode::Object;

template <class Type>
const Type* held(const JsonNode* node) {
  return node != nullptr ? std::get_if<Type>(&node->value) : nullptr;
}

std::optional<double> held_number(const JsonNode* node) {
  if (const auto* value = held<int64_t>(node)) return static_cast<double>(*value);
  if (const auto* value = held<uint64_t>(node)) return static_cast<double>(*value);
  if (const auto* value = held<double>(node)) return *value;
  return std::nullopt;
}

class TreeBuilder : public nlohmann::json_sax<nlohmann::json> {
 public:
  explicit TreeBuilder(JsonNode& root) : root_(root) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string& /*digits*/) override { return add(value); }
  bool string(std::string& value) override { return add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return open<Object>(); }
  bool start_array(size_t /*size*/) override { return open<Array>(); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(std::string& key) override {
    std::get<Object>(open_.back()->value).emplace_back().key = std::move(key);
    return true;
  }

  // The library's own message quotes the text.
  bool parse_error(size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    throw ApiError(400, fmt::format("the body is not valid JSON in UTF-8, at byte {}", position));
  }

 private:
  JsonNode& next_node() {
    if (++values_ > kMaxValues) {
      throw ApiError(400, fmt::format("the body holds more than {} values", kMaxValues));
    }
    if (open_.empty()) return root_;
    if (auto* array = std::get_if<Array>(&open_.back()->value)) return array->emplace_back();
    return std::get<Object>(open_.back()->value).back().node;
  }

  template <class Type>
  bool add(Type value) {
    next_node().value.emplace<Type>(std::move(value));
    return true;
  }

  template <class Container>
  bool open() {
    if (open_.size() == RequestBody::kMaxDepth) {
      throw ApiError(400, fmt::format("the body nests more than {} deep", RequestBody::kMaxDepth));
    }
    open_.push_back(&next_node());
    open_.back()->value.emplace<Container>();
    return true;
  }

  bool close() {
    open_.pop_back();
    return true;
  }

  // A value may take two bytes in the text, and takes forty here.
  static constexpr size_t kMaxValues = 4'000'000;

  JsonNode& root_;
  size_t values_ = 0;
  std::vector<JsonNode*> open_;
};

constexpr size_t kEscapeSize = 6;

// Whether a \uXXXX escape at `position` is one of the 1024 surrogates from `first` on.
bool is_surrogate(std::string_view text, size_t position, unsigned first) {
  const std::string_view escape = text.substr(position, kEscapeSize);
  if (escape.size() < kEscapeSize || !escape.starts_with("\\u")) return false;
  unsigned unit = 0;
  std::from_chars(escape.data() + 2, escape.data() + escape.size(), unit, 16);
  return unit >= first && unit < first + 1024;
}

std::string without_lone_surrogates(std::string text) {
  for (size_t at = text.find('\\'); at != std::string::npos; at = text.find('\\', at + 2)) {
    const bool high = is_surrogate(text, at, 0xD800);
    if (high && is_surrogate(text, at + kEscapeSize, 0xDC00)) {
      at += kEscapeSize;
    } else if (high || is_surrogate(text, at, 0xDC00)) {
      text.replace(at, kEscapeSize, "\\ufffd");
    }
  }
  return text;
}

Json written(const JsonNode& node) {
  return std::visit(
      []<class Type>(const Type& value) -> Json {
        if constexpr (std::is_same_v<Type, Array>) {
          JsonArray array;
          for (const JsonNode& element : value) array.add(written(element));
          return array;
        } else if constexpr (std::is_same_v<Type, Object>) {
          JsonObject object;
          for (const auto& [key, member] : value) object.add(key, written(member));
          return object;
        } else {
          return value;
        }
      },
      node.value);
}

// A key may be the client's own text, so a message repeats only its start.
std::string member_path(const std::string& parent, std::string_view key) {
  constexpr size_t kMaxShown = 64;
  return fmt::format("{}{}{}", parent, parent.empty() ? "" : ".",
                     to_valid_utf8(key.substr(0, kMaxShown)));
}

}  // namespace

Field::Field(const JsonNode* node, std::string path)
    : node_(held<std::nullptr_t>(node) != nullptr ? nullptr : node), path_(std::move(path)) {}

template <class Type>
const Type& Field::as(std::string_view type_name) const {
  const Type* value = held<Type>(required().node_);
  if (value == nullptr) refuse(fmt::format("must be {}", type_name));
  return *value;
}

bool Field::is_boolean() const { return held<bool>(node_) != nullptr; }
bool Field::is_number() const { return held_number(node_).has_value(); }
bool Field::is_string() const { return held<std::string>(node_) != nullptr; }
bool Field::is_array() const { return held<Array>(node_) != nullptr; }
bool Field::is_object() const { return held<Object>(node_) != nullptr; }
bool Field::is(std::string_view text) const { return is_string() && string() == text; }

Field Field::operator[](std::string_view key) const {
  const JsonNode* found = nullptr;
  if (present()) {
    // Of equal keys the last counts, as in JavaScript and Python.
    for (const auto& [name, member] : as<Object>("an object")) {
      if (name == key) found = &member;
    }
  }
  return {found, member_path(path_, key)};
}

std::vector<std::pair<std::string_view, Field>> Field::members() const {
  std::vector<std::pair<std::string_view, Field>> members;
  if (!present()) return members;
  for (const auto& [key, node] : as<Object>("an object")) {
    Field member(&node, member_path(path_, key));
    if (member) members.emplace_back(key, std::move(member));
  }
  return members;
}

std::vector<Field> Field::elements() const {
  std::vector<Field> elements;
  elements.reserve(size());
  for (size_t index = 0; index < size(); ++index) elements.push_back(at(index));
  return elements;
}

size_t Field::size() const { return present() ? as<Array>("an array").size() : 0; }

Field Field::at(size_t index) const {
  return {index < size() ? &as<Array>("an array")[index] : nullptr,
          fmt::format("{}[{}]", path_, index)};
}

const Field& Field::required() const {
  if (!present()) refuse("is required");
  return *this;
}

bool Field::boolean() const { return as<bool>("true or false"); }

const std::string& Field::string() const { return as<std::string>("a string"); }

double Field::number(double least, double most) const {
  const std::optional<double> value = held_number(required().node_);
  if (!value || *value < least || *value > most) {
    refuse(fmt::format("must be a number from {} to {}", least, most));
  }
  return *value;
}

int Field::integer(int least, int most) const {
  using Limits = std::numeric_limits<int>;
  const std::optional<double> value = held_number(required().node_);
  if (value && *value == std::floor(*value)) {
    const int whole = static_cast<int>(std::clamp<double>(*value, Limits::min(), Limits::max()));
    if (whole >= least && whole <= most) return whole;
  }
  if (most == Limits::max()) refuse(fmt::format("must be an integer, {} or more", least));
  refuse(fmt::format("must be an integer from {} to {}", least, most));
}

uint64_t Field::bits() const {
  if (const auto* value = held<int64_t>(node_)) return static_cast<uint64_t>(*value);
  const auto* real = held<double>(node_);
  if (real != nullptr && *real == std::floor(*real) && std::abs(*real) <= 0x1p53) {
    return static_cast<uint64_t>(static_cast<int64_t>(*real));
  }
  return as<uint64_t>("an integer of at most 64 bits");
}

std::optional<bool> Field::optional_boolean() const {
  return present() ? std::optional(boolean()) : std::nullopt;
}

std::optional<int> Field::optional_integer(int least, int most) const {
  return present() ? std::optional(integer(least, most)) : std::nullopt;
}

std::string Field::string_or(std::string_view fallback) const {
  return present() ? string() : std::string(fallback);
}

Json Field::json() const { return present() ? written(*node_) : Json(); }

void Field::refuse(std::string_view complaint) const {
  throw ApiError(400, fmt::format("{} {}", path_, complaint), path_);
}

RequestBody::RequestBody(std::string_view text) {
  auto root = std::make_unique<JsonNode>();
  TreeBuilder builder(*root);
  nlohmann::json::sax_parse(without_lone_surrogates(std::string(text)), &builder);
  if (held<Object>(root.get()) == nullptr) throw ApiError(400, "the body must be a JSON object");
  root_ = std::move(root);
}

RequestBody::~RequestBody() = default;

Field RequestBody::root() const { return {root_.get(), ""}; }

}  // namespace lockstep::server
