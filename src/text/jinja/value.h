// The values of a template. They are cheap to copy and, but for a namespace, never change.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "text/jinja/text.h"

namespace lockstep::jinja {

class Value;
struct Arguments;
struct Namespace;

// Wide enough for JSON's signed and unsigned integers. Magnitudes stay below 2^64.
using Integer = __int128;

struct Undefined {
  Text name;  // What was looked for. Empty for an argument that was left out.
};

struct None {};

// A list or a tuple. Like Text, it shares its buffer and extends it in place where it can.
class List {
 public:
  List() = default;
  List(std::initializer_list<Value> items);

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  // References and iterators are valid until a list on the same buffer is appended to.
  const Value& operator[](size_t index) const;
  const Value* begin() const;
  const Value* end() const;
  int depth() const;

  bool is_tuple() const { return is_tuple_; }
  List as_tuple(bool is_tuple = true) const;

  void append(Value item);

 private:
  struct Buffer;

  std::shared_ptr<Buffer> buffer_;
  uint32_t size_ = 0;
  bool is_tuple_ = false;
};

// A mapping in insertion order. Keys are strings, numbers, booleans or none.
class Dict {
 public:
  using Entry = std::pair<Value, Value>;

  // A key that comes twice keeps its first place and its last value.
  explicit Dict(std::vector<Entry> entries);

  std::span<const Entry> entries() const;
  const Value* find(const Value& key) const;
  int depth() const;

 private:
  struct Table;

  std::shared_ptr<const Table> table_;
};

// The variable `loop`.
struct Loop {
  List items;
  size_t index = 0;
};

// A macro, a global function, or a method with the value that it belongs to.
struct Function {
  std::function<Value(const Arguments&)> call;
  int depth = 0;  // Of the value that `call` holds.
};

class Value {
 public:
  Value() = default;
  Value(Undefined value) : data_(std::move(value)) {}
  Value(None value) : data_(value) {}
  Value(bool value) : data_(value) {}
  Value(Integer value);
  Value(size_t value) : data_(Integer{value}) {}
  Value(double value) : data_(value) {}
  Value(Text value) : data_(std::move(value)) {}
  Value(List value) : data_(std::move(value)) {}
  Value(Dict value) : data_(std::move(value)) {}
  Value(Loop value) : data_(std::move(value)) {}
  Value(Namespace* value) : data_(value) {}
  Value(Function value);
  Value(const void*) = delete;  // A pointer would become a boolean.

  template <class T>
  bool is() const {
    return std::holds_alternative<T>(data_);
  }
  template <class T>
  const T* get() const {
    return std::get_if<T>(&data_);
  }
  const Function* function() const;

  // As in Python, a boolean counts as an integer.
  bool is_integral() const { return is<Integer>() || is<bool>(); }
  bool is_number() const { return is_integral() || is<double>(); }
  bool truthy() const;
  // Levels of lists and mappings. Its bound keeps every walk over a value within the stack.
  int depth() const;

  // These fail on a value of another type.
  Integer integer() const;
  int64_t count() const;  // An integer, held within +-2^62 so that sums of two cannot overflow.
  double number() const;
  const Text& text() const;
  const Dict& dict() const;
  // What a loop visits: items, keys or characters.
  List items() const;
  size_t length() const;

  // For an argument of a built-in function.
  bool is_given() const;
  Value given_or(const Value& fallback) const { return is_given() ? *this : fallback; }

  // "a string", "none", "the undefined 'name'".
  std::string describe() const;
  [[noreturn]] void fail_expected(std::string_view wanted) const;

 private:
  std::variant<Undefined, None, bool, Integer, double, Text, List, Dict, Loop, Namespace*,
               std::shared_ptr<const Function>>
      data_;
};

// The interpreter owns these, so one that holds itself leaks nothing.
struct Namespace {
  std::map<std::string, Value, std::less<>> members;

  void set(std::string_view name, Value value);
};

struct Arguments {
  std::vector<Value> positional;
  std::vector<std::pair<std::string_view, Value>> named;

  // One value for each parameter. Fails on an argument that none of them takes.
  template <class... Names>
  std::array<Value, sizeof...(Names)> bind(Names... names) const {
    std::array<Value, sizeof...(Names)> values;
    bind_into(std::array<std::string_view, sizeof...(Names)>{names...}, values);
    return values;
  }
  void bind_into(std::span<const std::string_view> names, std::span<Value> values) const;
  // The arguments from the one at `first` on.
  Arguments from(size_t first) const;
};

}  // namespace lockstep::jinja
