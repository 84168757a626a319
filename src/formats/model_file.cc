#include "formats/model_file.h"

#include <algorithm>

#include "base/letter_case.h"
#include "base/log.h"
#include "base/units.h"

namespace lockstep {

std::shared_ptr<const MappedFile> map_model_file(const std::filesystem::path& path) {
  auto file = std::make_shared<const MappedFile>(path);
  const std::string start = lower_case(file->text().substr(0, 64));
  if (start.empty()) fail("{} is empty: download it again", path.string());
  if (start.starts_with("version https://git-lfs")) {
    fail("{} is a Git LFS pointer, not the file itself: run `git lfs pull`", path.string());
  }
  if (start.starts_with("<!doctype html") || start.starts_with("<html")) {
    fail("{} is a web page, not the file that the page offers: download it again", path.string());
  }
  return file;
}

bool is_present(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

bool has_extension(const std::filesystem::path& path, std::string_view extension) {
  return lower_case(path.extension().string()) == extension;
}

std::string quote(std::string_view text) {
  constexpr size_t kShown = 100;
  if (text.size() <= kShown) return fmt::format("'{}'", log::printable(text));
  size_t cut = kShown;
  while (cut > kShown - 3 && (text[cut] & 0xC0) == 0x80) --cut;  // not inside a UTF-8 character
  return fmt::format("'{}...'", log::printable(text.substr(0, cut)));
}

uint64_t stored_size(std::string_view name, const TypeTraits& type,
                     std::span<const int64_t> shape) {
  // Far above any real tensor, and low enough that no sum of sizes overflows.
  constexpr int64_t kMaxValues = int64_t{1} << 40;
  int64_t values = 1;
  for (const int64_t extent : shape) {
    if (extent < 1 || extent > kMaxValues / values) {
      fail("tensor {} has an impossible shape: the file is corrupt", quote(name));
    }
    values *= extent;
  }
  const int64_t columns = shape.empty() ? 1 : shape.back();
  if (columns % type.block_values != 0) {
    fail("tensor {} has rows of {} values, but {} needs a multiple of {}", quote(name), columns,
         type.name, type.block_values);
  }
  return values / type.block_values * type.block_bytes;
}

TensorInfo fold_shape(std::string_view name, DType type, std::span<const int64_t> shape) {
  const uint64_t size = stored_size(name, traits(type), shape);
  TensorInfo info{.type = type, .columns = shape.empty() ? 1 : shape.back()};
  info.rows = static_cast<int64_t>(size / info.row_bytes());
  return info;
}

int64_t checked_size(const Metadata& settings, std::string_view key,
                     std::optional<int64_t> fallback) {
  const int64_t value = settings.integer(key, fallback);
  if (value < 1 || value > kMaxSetting) fail("{} is {}, outside 1 to {}", key, value, kMaxSetting);
  return value;
}

void require_setting(const Metadata& settings, std::string_view key, double only) {
  const double value = settings.number(key, only);
  if (value != only) fail("{} = {} is not supported", key, value);
}

void require_size(const MappedFile& file, uint64_t size) {
  const size_t actual = file.bytes().size();
  if (actual < size) {
    fail("the file is truncated, {} short of {}: download it again", format_bytes(size - actual),
         format_bytes(size));
  }
}

}  // namespace lockstep
