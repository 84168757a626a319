// The sidecars that are built beside the tests.
#pragma once

#include <filesystem>
#include <string>

namespace lockstep::testing {

inline std::string built_file(const std::string& name) {
  return std::filesystem::read_symlink("/proc/self/exe").replace_filename(name);
}

inline std::string fake_sidecar(const std::string& fault) {
  return built_file("libfake_sidecar_" + fault + ".so");
}

}  // namespace lockstep::testing
