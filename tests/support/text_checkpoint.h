#pragma once

#include <map>
#include <string>

#include "base/error.h"
#include "formats/checkpoint.h"

namespace lockstep::testing {

// Keys and companion files that a test sets by hand, and no tensors.
struct TextCheckpoint : Checkpoint {
  const Metadata& metadata() const override { return keys; }
  const std::map<std::string, TensorInfo, std::less<>>& tensors() const override { return none; }
  Tensor read(std::string_view name) const override { fail("there is no tensor {}", name); }
  std::optional<std::string> companion(std::string_view file_name) const override {
    const auto found = files.find(file_name);
    return found == files.end() ? std::nullopt : std::optional(found->second);
  }

  Metadata keys;
  std::map<std::string, std::string, std::less<>> files;
  std::map<std::string, TensorInfo, std::less<>> none;
};

}  // namespace lockstep::testing
