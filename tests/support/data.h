#pragma once

#include <filesystem>

namespace lockstep::testing {

// The small trained hybrid and its reference outputs. A test program that was copied to another
// machine finds them under its working directory.
inline std::filesystem::path pocket() {
  const std::filesystem::path built_with = LOCKSTEP_TEST_DATA;
  return (std::filesystem::exists(built_with) ? built_with : "tests/data") / "pocket";
}

}  // namespace lockstep::testing
