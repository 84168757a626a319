// Reads one value of JSON, or of what a model writes in its place, and writes it as strict JSON.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep {

// As the inside of a JSON string.
void append_escaped(std::string_view text, std::string& out);
std::string json_string(std::string_view text);

// It takes Python's quotes and constants, bare keys, trailing commas, numbers such as +.5, and raw
// line breaks and unknown escapes in strings. Of members with one key it keeps the first.
class LooseJson {
 public:
  // Clients send arguments back inside a request, whose nesting is limited.
  static constexpr size_t kMaxDepth = 48;

  // An array or object that is open.
  struct Level {
    char closer = 0;
    bool empty = true;
    size_t value_at = 0;  // where in the output its latest value begins
    std::string key;      // of that value
    std::set<std::string> keys;
  };

  // `on_value` is called after each value inside an array or object. It may rewrite that value.
  explicit LooseJson(std::function<void()> on_value = {}) : on_value_(std::move(on_value)) {}

  // False if the text can no longer be a value. Nothing more may be pushed then.
  bool push(char byte);
  // At the end of the text: whether it is a value. With `close`, last brackets may be missing.
  bool finish(bool close);

  bool whole() const { return state_ == State::kAfter && levels_.empty(); }
  bool in_string() const { return state_ == State::kString; }
  bool in_string_value() const { return in_string() && !in_key_; }
  bool repaired() const { return repaired_; }
  const std::vector<Level>& levels() const { return levels_; }
  // The latest string, decoded.
  const std::string& string() const { return string_; }
  std::string& output() { return output_; }
  // How much of the output is here to stay: not a member that will be dropped.
  size_t settled() const { return drop_depth_ > 0 ? drop_at_ : output_.size(); }

 private:
  enum class State { kValue, kKey, kColon, kAfter, kString, kWord };

  bool begin_item(char byte);
  bool close_level(char byte);
  void push_string(char byte);
  bool push_escape(char byte);
  void add_unit(uint32_t unit);
  void add_text(std::string_view text);
  bool end_word();
  void end_key();
  void end_value();

  std::function<void()> on_value_;
  std::vector<Level> levels_;
  std::string output_;
  std::string string_;  // or the bare word that is being read
  std::string escape_;  // that is being read
  State state_ = State::kValue;
  uint32_t high_surrogate_ = 0;
  size_t drop_at_ = 0;
  size_t drop_depth_ = 0;  // of the object whose member is being dropped, or 0
  char quote_ = 0;
  bool in_key_ = false;
  bool repaired_ = false;
};

}  // namespace lockstep
