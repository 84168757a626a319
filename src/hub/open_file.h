#pragma once

#include <filesystem>
#include <string_view>

namespace lockstep::hub {

// A file that is open for appending, and made if it is missing. Failures name it and their cause.
class OpenFile {
 public:
  explicit OpenFile(std::filesystem::path path);
  ~OpenFile();
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;

  void append(std::string_view bytes);
  void clear();
  // Waits until the contents are on the disk, then renames the file.
  void publish_as(const std::filesystem::path& name);

  // The lock that `huggingface_hub` takes. It lasts until the file is closed.
  bool try_lock();
  void lock();

 private:
  void check(bool succeeded) const;

  std::filesystem::path path_;
  int descriptor_ = -1;
};

}  // namespace lockstep::hub
