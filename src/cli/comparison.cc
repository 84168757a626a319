#include "cli/comparison.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

namespace lockstep::cli {
namespace {

// Unlike floats, these tell 0 from -0.
uint32_t bits(float value) { return std::bit_cast<uint32_t>(value); }

std::string spelled(float value) { return fmt::format("{} ({:#010x})", value, bits(value)); }

Difference difference(std::string field, std::string expected, std::string actual) {
  return {.field = std::move(field), .expected = std::move(expected), .actual = std::move(actual)};
}

std::optional<Difference> compare(TokenValue expected, TokenValue actual) {
  if (expected.token != actual.token) {
    return difference("token", std::to_string(expected.token), std::to_string(actual.token));
  }
  if (bits(expected.value) == bits(actual.value)) return std::nullopt;
  return difference("log-probability", spelled(expected.value), spelled(actual.value));
}

std::optional<Difference> compare(const Draw& expected, const Draw& actual) {
  std::optional<Difference> found = compare(TokenValue{expected.token, expected.logprob},
                                            TokenValue{actual.token, actual.logprob});
  for (int rank = 0; !found && rank < kMaxTopLogprobs; ++rank) {
    found = compare(expected.top[rank], actual.top[rank]);
    if (found) found->field += fmt::format(" of rank {}", rank + 1);
  }
  return found;
}

std::optional<Difference> compare(const Draws& expected, const Draws& actual) {
  const int shared = static_cast<int>(std::min(expected.size(), actual.size()));
  for (int position = 0; position < shared; ++position) {
    if (std::optional<Difference> found = compare(expected[position], actual[position])) {
      found->position = position;
      return found;
    }
  }
  if (expected.size() == actual.size()) return std::nullopt;
  Difference found =
      difference("length", std::to_string(expected.size()), std::to_string(actual.size()));
  found.position = shared;
  return found;
}

}  // namespace

std::optional<Difference> first_difference(std::span<const Draws> expected,
                                           std::span<const Draws> actual) {
  for (int request = 0; request < std::ssize(expected); ++request) {
    if (std::optional<Difference> found = compare(expected[request], actual[request])) {
      found->request = request;
      return found;
    }
  }
  return std::nullopt;
}

}  // namespace lockstep::cli
