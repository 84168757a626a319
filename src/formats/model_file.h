// What the readers of untrusted model files share.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/mapped_file.h"
#include "formats/metadata.h"
#include "formats/tensor.h"

namespace lockstep {

// Maps the file, and fails if it is empty, or a Git LFS pointer or a web page saved in its place.
std::shared_ptr<const MappedFile> map_model_file(const std::filesystem::path& path);

// False too where the path cannot be examined.
bool is_present(const std::filesystem::path& path);

// In any letter case. `extension` is in lower case, with its dot.
bool has_extension(const std::filesystem::path& path, std::string_view extension);

// The start of a text from a file, in quotes, fit for one line of a message.
std::string quote(std::string_view text);

// The bytes of a row-major shape. Fails unless its size is sane and whole blocks fill its rows.
uint64_t stored_size(std::string_view name, const TypeTraits& type, std::span<const int64_t> shape);

// The matrix of a row-major shape. Fails as stored_size does.
TensorInfo fold_shape(std::string_view name, DType type, std::span<const int64_t> shape);

// A count or a width, small enough that products of them do not overflow.
inline constexpr int64_t kMaxSetting = 1 << 20;
int64_t checked_size(const Metadata& settings, std::string_view key,
                     std::optional<int64_t> fallback = {});

// Fails if the setting is there and is not `only`.
void require_setting(const Metadata& settings, std::string_view key, double only);

// Fails if the file is shorter than its header says.
void require_size(const MappedFile& file, uint64_t size);

// Returns work(), and puts the path before the message of an Error from it.
template <class Work>
auto naming_file(const std::filesystem::path& path, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

}  // namespace lockstep
