#include "hub/cache.h"

#include <algorithm>

#include "base/letter_case.h"
#include "base/log.h"
#include "hub/names.h"
#include "hub/open_file.h"

namespace lockstep::hub {
namespace {

namespace fs = std::filesystem;

// Empty if there is no such folder.
fs::directory_iterator entries_of(const fs::path& folder) {
  return fs::is_directory(folder) ? fs::directory_iterator(folder) : fs::directory_iterator();
}

bool is_complete(const fs::path& path, const RemoteFile& file) {
  return fs::is_regular_file(path) && fs::file_size(path) == file.size;
}

// The hub ignores letter case, so a folder in another case holds the same repository.
fs::path find_folder(const fs::path& cache, std::string repository) {
  const std::string name = "models--" + repository.replace(repository.find('/'), 1, "--");
  if (!fs::exists(cache / name)) {
    for (const fs::path& folder : entries_of(cache)) {
      if (upper_case(folder.filename().string()) == upper_case(name)) return folder;
    }
  }
  return cache / name;
}

}  // namespace

RepositoryCache::RepositoryCache(const fs::path& cache, const std::string& repository)
    : folder_(find_folder(cache, repository)) {}

fs::path RepositoryCache::lock_path(const std::string& name) const {
  return folder_.parent_path() / ".locks" / folder_.filename() / (name + ".lock");
}

fs::path RepositoryCache::provide(const std::string& commit, const RemoteFile& file,
                                  const std::function<void(const fs::path&)>& write_blob) const {
  fs::path link = folder_ / "snapshots" / commit / file.path;
  if (is_complete(link, file)) return link;

  OpenFile lock(lock_path(file.hash));
  if (!lock.try_lock()) {
    log::info("waiting for another download of {}", file.path);
    lock.lock();
  }
  const fs::path blob = folder_ / "blobs" / file.hash;
  if (!is_complete(blob, file)) write_blob(blob);
  if (!is_complete(link, file)) {
    fs::create_directories(link.parent_path());
    fs::remove(link);
    fs::create_symlink(blob.lexically_relative(link.parent_path()), link);
  }
  return link;
}

void RepositoryCache::set_main(const std::string& commit) const {
  const fs::path ref = folder_ / "refs" / "main";
  if (read_short_file(ref) == commit) return;
  OpenFile lock(lock_path("main"));
  lock.lock();
  OpenFile draft(folder_ / "blobs" / "main.incomplete");
  draft.clear();
  draft.append(commit);
  fs::create_directories(ref.parent_path());
  draft.publish_as(ref);
}

std::vector<fs::path> RepositoryCache::snapshots() const {
  const std::string main = read_short_file(folder_ / "refs" / "main");
  std::vector<fs::path> folders;
  for (const fs::directory_entry& entry : entries_of(folder_ / "snapshots")) {
    if (entry.is_directory()) folders.push_back(entry.path());
  }
  std::ranges::sort(folders, std::greater(), [&](const fs::path& folder) {
    return std::pair(folder.filename() == main, fs::last_write_time(folder));
  });
  return folders;
}

std::set<std::string> files_in(const fs::path& snapshot) {
  std::set<std::string> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(snapshot)) {
    if (entry.is_regular_file()) files.insert(entry.path().lexically_relative(snapshot));
  }
  return files;
}

}  // namespace lockstep::hub
