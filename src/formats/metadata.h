#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace lockstep {

// A checkpoint's settings, under GGUF's keys. Booleans are the integers 0 and 1.
class Metadata {
 public:
  using Value = std::variant<int64_t, double, std::string, std::vector<int64_t>,
                             std::vector<double>, std::vector<std::string>>;

  void set(std::string key, Value value);
  bool has(std::string_view key) const;

  // These fail, naming the key, when its value is of another kind, or when it is absent and there
  // is no fallback. An integer serves as a number.
  int64_t integer(std::string_view key, std::optional<int64_t> fallback = {}) const;
  double number(std::string_view key, std::optional<double> fallback = {}) const;
  std::string string(std::string_view key, std::optional<std::string_view> fallback = {}) const;
  const std::vector<int64_t>& integers(std::string_view key) const;
  const std::vector<std::string>& strings(std::string_view key) const;

  const std::map<std::string, Value, std::less<>>& values() const { return values_; }

 private:
  std::map<std::string, Value, std::less<>> values_;
};

}  // namespace lockstep
