#pragma once

#include <filesystem>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "hub/listing.h"

namespace lockstep::hub {

// One repository in the Hugging Face cache:
//
//   models--owner--repo/blobs/HASH                the contents of a file
//   models--owner--repo/snapshots/COMMIT/PATH     a relative link to its blob
//   models--owner--repo/refs/main                 a commit
//   .locks/models--owner--repo/HASH.lock          held while that blob is written
class RepositoryCache {
 public:
  RepositoryCache(const std::filesystem::path& cache, const std::string& repository);

  // The file's path in its snapshot. If its blob is missing, `write_blob` is called to make it.
  std::filesystem::path provide(
      const std::string& commit, const RemoteFile& file,
      const std::function<void(const std::filesystem::path&)>& write_blob) const;

  void set_main(const std::string& commit) const;

  // The snapshot of the main branch, then the others from the newest to the oldest.
  std::vector<std::filesystem::path> snapshots() const;

 private:
  std::filesystem::path lock_path(const std::string& name) const;

  std::filesystem::path folder_;
};

// The paths, within the snapshot, of the files whose blobs are there.
std::set<std::string> files_in(const std::filesystem::path& snapshot);

}  // namespace lockstep::hub
