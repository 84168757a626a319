#pragma once

#include <filesystem>

#include "formats/contents.h"

namespace lockstep {

// Views of the tensors in a folder's model.safetensors, or in the shards that its index names,
// under their own names.
LazyTensors read_safetensors(const std::filesystem::path& folder);

}  // namespace lockstep
