#pragma once

#include <filesystem>

#include "formats/contents.h"

namespace lockstep {

// The list of the 92,000 tensors of a 397B whose experts are stored singly takes 14 MB.
inline constexpr size_t kMaxTensorListBytes = 16 << 20;

// Under their own names.
struct Safetensors {
  LazyTensors tensors;                                   // views of the files
  std::map<std::string, std::vector<int64_t>> integers;  // the tensors of type I64, which are short

  bool contains(const std::string& name) const {
    return tensors.contains(name) || integers.contains(name);
  }
};

// What is in a folder's model.safetensors, or in the shards that its index names.
Safetensors read_safetensors(const std::filesystem::path& folder);

}  // namespace lockstep
