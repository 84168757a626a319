#pragma once

#include <filesystem>
#include <string>

namespace lockstep::cli {

// A new folder, which is removed with all that it holds.
class TemporaryFolder {
 public:
  // `parent` is made if need be.
  explicit TemporaryFolder(const std::filesystem::path& parent);
  ~TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

}  // namespace lockstep::cli
