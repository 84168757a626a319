// For the targets that read a model's files.
#pragma once

#include <filesystem>
#include <string_view>

namespace lockstep::fuzz {

// A folder of this process's own, which goes when the process ends.
const std::filesystem::path& scratch_folder();

// Replaces a file of that folder. With no bytes, there is no file.
std::filesystem::path put_file(std::string_view name, std::string_view bytes);

// Opens a model, and reads and decodes all of it.
void read_model(const std::filesystem::path& path);

}  // namespace lockstep::fuzz
