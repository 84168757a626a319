// The GGUF container, versions 2 and 3. It knows no model.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/mapped_file.h"
#include "formats/contents.h"
#include "formats/gguf_keys.h"

namespace lockstep {

// Two steps, so that a foreign model is refused for its architecture and not for a tensor's type.
class GgufFile {
 public:
  explicit GgufFile(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  Metadata& metadata() { return metadata_; }
  StoredKeys stored_keys() const { return {stored_.begin(), stored_.end()}; }
  int64_t tensor_count() const { return std::ssize(records_); }

  // Adds the file's tensors, as views or widened, after checking their types and extents. From
  // `first_unread_block` on, a tensor of an unsupported type is left out instead of refused.
  void add_tensors(LazyTensors& tensors, std::optional<int64_t> first_unread_block) const;

 private:
  struct Record {
    std::string name;
    std::vector<int64_t> shape;  // row-major
    uint32_t type = 0;
    uint64_t offset = 0;
  };

  void read_header();

  std::filesystem::path path_;
  std::shared_ptr<const MappedFile> file_;
  Metadata metadata_;
  std::map<std::string, std::string_view> stored_;  // the keys' bytes in file_
  std::vector<Record> records_;
  uint64_t alignment_ = 0;
  uint64_t data_start_ = 0;
};

}  // namespace lockstep
