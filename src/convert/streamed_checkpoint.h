#pragma once

#include <filesystem>
#include <memory>

#include "formats/checkpoint.h"

namespace lockstep {

// A checkpoint for reading each tensor once. The pages of a mapped file count as resident memory
// until it is unmapped, so this one maps its files afresh after every so many bytes.
std::unique_ptr<Checkpoint> open_streamed(const std::filesystem::path& path);

}  // namespace lockstep
