#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>

namespace lockstep {

// A file that gets its name only when it is complete and on the disk. Until then it has none, so
// not even a killed process leaves anything behind. Where the file system cannot do that, it has a
// temporary name, which the destructor removes.
class OutputFile {
 public:
  // Fails if the folder cannot be written, or if `path` is anything but a regular file or absent.
  explicit OutputFile(std::filesystem::path path);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  // Fails if the disk has less than this free.
  void require_room(uint64_t bytes) const;

  void write(std::span<const std::byte> bytes);
  uint64_t size() const { return size_; }

  // Without `replace`, fails if a file of that name is there by now.
  void publish(bool replace);

 private:
  [[noreturn]] void fail_with(int error) const;

  std::filesystem::path path_;
  std::filesystem::path temporary_;
  bool has_temporary_name_ = false;
  int file_ = -1;
  uint64_t size_ = 0;
};

}  // namespace lockstep
