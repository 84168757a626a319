#pragma once

#include <filesystem>

#include "formats/contents.h"

namespace lockstep {

// The model in a Hugging Face folder, as its conversion to GGUF would hold it, less the tokenizer.
Contents read_folder(const std::filesystem::path& folder);

}  // namespace lockstep
