#include "hub/open_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "base/error.h"

namespace lockstep::hub {

OpenFile::OpenFile(std::filesystem::path path) : path_(std::move(path)) {
  std::filesystem::create_directories(path_.parent_path());
  descriptor_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  check(descriptor_ >= 0);
}

OpenFile::~OpenFile() { close(descriptor_); }

void OpenFile::check(bool succeeded) const {
  const int cause = errno;
  if (!succeeded) fail("cannot write {}: {}", path_.string(), std::strerror(cause));
}

void OpenFile::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
    check(written >= 0);
    bytes.remove_prefix(written);
  }
}

void OpenFile::clear() { check(ftruncate(descriptor_, 0) == 0); }

void OpenFile::publish_as(const std::filesystem::path& name) {
  check(fsync(descriptor_) == 0);
  std::filesystem::rename(path_, name);
}

bool OpenFile::try_lock() { return flock(descriptor_, LOCK_EX | LOCK_NB) == 0; }

void OpenFile::lock() { check(flock(descriptor_, LOCK_EX) == 0); }

}  // namespace lockstep::hub
