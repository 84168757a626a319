#pragma once

#include <filesystem>

#include "formats/contents.h"

namespace lockstep {

// The model in a GGUF file, or in the split set that the file is any part of.
Contents read_gguf(const std::filesystem::path& path);

}  // namespace lockstep
