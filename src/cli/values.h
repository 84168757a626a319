// The kinds of value that a setting can have, and how each is read from text.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/letter_case.h"
#include "cli/settings.h"

namespace lockstep::cli {

template <class T>
struct ValueKind {
  std::string placeholder;  // in the help
  std::string expected;     // completes "must be ..."
  std::function<std::optional<T>(std::string_view)> parse;
};

std::string_view trimmed(std::string_view text);

// The limits are inclusive.
ValueKind<int> whole_number(int least, int most, int multiple = 1);
ValueKind<uint64_t> unsigned_64();
ValueKind<float> real_number(float least, float most);
// "23GiB", "8000 MB", "1.5G". A unit of one letter is binary.
ValueKind<size_t> byte_size();
ValueKind<size_t> byte_size_or_zero();
ValueKind<bool> on_or_off();
ValueKind<DraftChoice> drafter();
// "auto" is zero.
ValueKind<int> draft_width();
ValueKind<std::string> any_text();
ValueKind<std::string> some_text();
ValueKind<std::string> file_name();
ValueKind<std::string> folder_name();
ValueKind<std::string> model_name();
// In lower case.
ValueKind<std::string> identifier();
// In digits; "localhost" is 127.0.0.1.
ValueKind<std::string> ip_address();
// Without the white space around it, which HTTP does not carry.
ValueKind<std::string> api_key();
// These two are in the form that server::Access compares, or "*".
ValueKind<std::string> host_name();
ValueKind<std::string> web_origin();

template <class T>
ValueKind<T> choice(const std::vector<std::pair<std::string_view, T>>& choices) {
  std::string names;
  for (const auto& [name, value] : choices) names.append(names.empty() ? "" : "|").append(name);
  return {names, "one of " + names, [choices](std::string_view text) -> std::optional<T> {
            for (const auto& [name, value] : choices) {
              if (name == lower_case(trimmed(text))) return value;
            }
            return std::nullopt;
          }};
}

}  // namespace lockstep::cli
