#pragma once

#include <filesystem>

#include "formats/contents.h"
#include "formats/gguf_keys.h"

namespace lockstep {

// The model in a GGUF file, or in the split set that the file is any part of.
Contents read_gguf(const std::filesystem::path& path);

// The model's keys as its first part stores them.
StoredKeys read_stored_keys(const std::filesystem::path& path);

// Puts a Llama GGUF's query and key rows into the order of rotary pairs that a Checkpoint has.
void move_pairs_apart(Contents& contents);

}  // namespace lockstep
