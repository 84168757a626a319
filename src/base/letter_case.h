// The case of ASCII letters, whatever the locale. Other bytes stay as they are.
#pragma once

#include <string>
#include <string_view>

namespace lockstep {

inline std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& byte : lower) {
    if (byte >= 'A' && byte <= 'Z') byte += 'a' - 'A';
  }
  return lower;
}

inline std::string upper_case(std::string_view text) {
  std::string upper(text);
  for (char& byte : upper) {
    if (byte >= 'a' && byte <= 'z') byte -= 'a' - 'A';
  }
  return upper;
}

}  // namespace lockstep
