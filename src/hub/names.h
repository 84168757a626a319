// Checks on the names that end up in paths and URLs, and the string handling around them.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep::hub {

inline constexpr size_t kSha1Digits = 40;
inline constexpr size_t kSha256Digits = 64;

struct ModelName {
  std::string repository;       // "owner/repo".
  std::string quant;            // Empty if none is given.
  std::string preferred_quant;  // Tried first where `quant` is empty.
};

std::optional<ModelName> parse_model_name(std::string_view text);

bool is_hash(std::string_view text, size_t digits);
// Whether a relative path stays below the folder that it starts in, and is fit to print.
bool is_safe_path(std::string_view path);

// Without white space at its ends, and without a byte-order mark.
std::string trimmed(std::string_view text);
// The trimmed start of a file; empty if it cannot be read.
std::string read_short_file(const std::filesystem::path& path);

}  // namespace lockstep::hub
