#include "text/jinja/value.h"

#include <algorithm>

#include "base/log.h"
#include "text/jinja/limits.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"

namespace lockstep::jinja {
namespace {

bool is_key(const Value& value) {
  return value.is<Text>() || value.is_number() || value.is<None>();
}

// Any order serves in which equal keys, such as 1 and 1.0, are neighbours.
struct KeyOrder {
  static int rank(const Value& key) { return key.is<Text>() ? 0 : key.is_number() ? 1 : 2; }

  bool operator()(const Value& left, const Value& right) const {
    if (rank(left) != rank(right)) return rank(left) < rank(right);
    return !left.is<None>() && compare(left, right) < 0;
  }
};

}  // namespace

struct List::Buffer {
  std::vector<Value> items;
  int depth = 1;
};

List::List(std::initializer_list<Value> items) {
  for (const Value& item : items) append(item);
}

const Value& List::operator[](size_t index) const { return buffer_->items[index]; }
const Value* List::begin() const { return buffer_ ? buffer_->items.data() : nullptr; }
const Value* List::end() const { return begin() + size_; }
int List::depth() const { return buffer_ ? buffer_->depth : 1; }

List List::as_tuple(bool is_tuple) const {
  List list = *this;
  list.is_tuple_ = is_tuple;
  return list;
}

void List::append(Value item) {
  if (size_ == kMaxListItems) fail("a list grows beyond {} items", kMaxListItems);
  const int wanted_depth = std::max(depth(), item.depth() + 1);
  // An item that is shallower than the buffer cannot hold it, so no buffer comes to own itself.
  if (!buffer_ || size_ != buffer_->items.size() || wanted_depth > buffer_->depth) {
    check_depth(wanted_depth, kMaxNesting);
    spend_memory(sizeof(Buffer) + (size_ * sizeof(Value)));
    buffer_ = std::make_shared<Buffer>(Buffer{std::vector<Value>(begin(), end()), wanted_depth});
  }
  spend_memory(sizeof(Value));
  buffer_->items.push_back(std::move(item));
  ++size_;
}

struct Dict::Table {
  std::vector<Entry> entries;
  std::map<Value, size_t, KeyOrder> places;
  int depth = 1;
};

Dict::Dict(std::vector<Entry> entries) {
  spend_memory(sizeof(Table) + (entries.size() * (3 * sizeof(Value) + kMapNodeBytes)));
  auto table = std::make_shared<Table>();
  for (Entry& entry : entries) {
    if (!is_key(entry.first)) entry.first.fail_expected("a string or a number as a key");
    table->depth = std::max(table->depth, entry.second.depth() + 1);
    const auto [place, is_new] = table->places.try_emplace(entry.first, table->entries.size());
    if (is_new) {
      table->entries.push_back(std::move(entry));
    } else {
      table->entries[place->second].second = std::move(entry.second);
    }
  }
  check_depth(table->depth, kMaxNesting);
  table_ = std::move(table);
}

std::span<const Dict::Entry> Dict::entries() const { return table_->entries; }
int Dict::depth() const { return table_->depth; }

const Value* Dict::find(const Value& key) const {
  if (!is_key(key)) return nullptr;
  const auto place = table_->places.find(key);
  return place == table_->places.end() ? nullptr : &table_->entries[place->second].second;
}

Value::Value(Integer value) : data_(value) {
  if (value > UINT64_MAX || -value > UINT64_MAX) fail("an integer needs more than 64 bits");
}

Value::Value(Function value) : data_(std::make_shared<const Function>(std::move(value))) {
  spend_memory(sizeof(Function) + sizeof(Value));
}

const Function* Value::function() const {
  const auto* function = get<std::shared_ptr<const Function>>();
  return function ? function->get() : nullptr;
}

bool Value::truthy() const {
  if (is_number()) return number() != 0;
  if (const auto* string = get<Text>()) return !string->empty();
  if (is<List>() || is<Dict>()) return length() > 0;
  return !is<Undefined>() && !is<None>();
}

int Value::depth() const {
  if (const auto* list = get<List>()) return list->depth();
  if (const auto* mapping = get<Dict>()) return mapping->depth();
  if (const auto* loop = get<Loop>()) return loop->items.depth();
  return function() ? function()->depth : 0;
}

Integer Value::integer() const {
  if (!is_integral()) fail_expected("an integer");
  return is<bool>() ? Integer{*get<bool>()} : *get<Integer>();
}

int64_t Value::count() const {
  constexpr Integer kBound = (Integer{1} << 62) - 1;
  return static_cast<int64_t>(std::clamp(integer(), -kBound, kBound));
}

double Value::number() const {
  if (!is_number()) fail_expected("a number");
  return is<double>() ? *get<double>() : static_cast<double>(integer());
}

const Text& Value::text() const {
  if (!is<Text>()) fail_expected("a string");
  return *get<Text>();
}

const Dict& Value::dict() const {
  if (!is<Dict>()) fail_expected("a mapping");
  return *get<Dict>();
}

List Value::items() const {
  if (const auto* list = get<List>()) return list->as_tuple(false);
  List result;
  if (const auto* mapping = get<Dict>()) {
    for (const Dict::Entry& entry : mapping->entries()) result.append(entry.first);
  } else if (const auto* string = get<Text>()) {
    spend_search(string->size());
    for (size_t begin = 0; begin < string->size();) {
      const size_t end = begin + character_at(string->view(), begin).size;
      result.append(string->slice(begin, end));
      begin = end;
    }
  } else if (!is<Undefined>()) {
    fail_expected("a list, a mapping or a string");
  }
  return result;
}

size_t Value::length() const {
  if (const auto* string = get<Text>()) return count_characters(string->view());
  if (const auto* mapping = get<Dict>()) return mapping->entries().size();
  return items().size();
}

bool Value::is_given() const { return !is<Undefined>() || !get<Undefined>()->name.empty(); }

std::string Value::describe() const {
  if (!is_given()) return "nothing";
  if (const auto* undefined = get<Undefined>()) {
    return fmt::format("the undefined '{}'",
                       log::printable(undefined->name.view().substr(0, kMaxNameBytes)));
  }
  static constexpr std::array kTypes = {"",         "none",        "a boolean", "an integer",
                                        "a float",  "a string",    "a list",    "a mapping",
                                        "the loop", "a namespace", "a function"};
  static_assert(kTypes.size() == std::variant_size_v<decltype(data_)>);
  return kTypes[data_.index()];
}

void Value::fail_expected(std::string_view wanted) const {
  fail("expected {}, not {}", wanted, describe());
}

void Namespace::set(std::string_view name, Value value) {
  spend_search(name.size());
  if (members.insert_or_assign(std::string(name), std::move(value)).second) {
    spend_memory(kMapNodeBytes + sizeof(std::string) + name.size() + sizeof(Value));
  }
}

void Arguments::bind_into(std::span<const std::string_view> names, std::span<Value> values) const {
  if (positional.size() > names.size()) {
    fail("{} arguments are given where at most {} are supported", positional.size(), names.size());
  }
  spend_steps(names.size() * (1 + named.size()));
  std::copy(positional.begin(), positional.end(), values.begin());
  for (const auto& [name, value] : named) {
    const size_t place = std::find(names.begin(), names.end(), name) - names.begin();
    if (place == names.size()) fail("the argument '{}' is not supported here", name);
    if (place < positional.size()) fail("the argument '{}' is given twice", name);
    values[place] = value;
  }
}

Arguments Arguments::from(size_t first) const {
  spend_steps(positional.size() + named.size());
  return {{positional.begin() + std::min(first, positional.size()), positional.end()}, named};
}

}  // namespace lockstep::jinja
