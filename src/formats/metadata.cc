#include "formats/metadata.h"

#include "base/error.h"

namespace lockstep {
namespace {

template <class T>
const T& get(const Metadata& metadata, std::string_view key, std::string_view kind) {
  const auto found = metadata.values().find(key);
  if (found == metadata.values().end()) fail("the model's setting {} is missing", key);
  const T* value = std::get_if<T>(&found->second);
  if (value == nullptr) fail("the model's setting {} is not {}", key, kind);
  return *value;
}

}  // namespace

void Metadata::set(std::string key, Value value) {
  values_.insert_or_assign(std::move(key), std::move(value));
}

bool Metadata::has(std::string_view key) const { return values_.contains(key); }

int64_t Metadata::integer(std::string_view key, std::optional<int64_t> fallback) const {
  return fallback && !has(key) ? *fallback : get<int64_t>(*this, key, "an integer");
}

double Metadata::number(std::string_view key, std::optional<double> fallback) const {
  const auto found = values_.find(key);
  if (found != values_.end() && std::holds_alternative<int64_t>(found->second)) {
    return static_cast<double>(std::get<int64_t>(found->second));
  }
  return fallback && !has(key) ? *fallback : get<double>(*this, key, "a number");
}

std::string Metadata::string(std::string_view key, std::optional<std::string_view> fallback) const {
  return fallback && !has(key) ? std::string(*fallback) : get<std::string>(*this, key, "a string");
}

const std::vector<int64_t>& Metadata::integers(std::string_view key) const {
  return get<std::vector<int64_t>>(*this, key, "a list of integers");
}

const std::vector<std::string>& Metadata::strings(std::string_view key) const {
  return get<std::vector<std::string>>(*this, key, "a list of strings");
}

}  // namespace lockstep
