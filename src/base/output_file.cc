#include "base/output_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <random>

#include "base/error.h"
#include "base/units.h"

namespace lockstep {
namespace {

constexpr mode_t kMode = 0666;  // less the umask
// The only way to name a file that has no name, without privileges.
constexpr const char* kOpenFiles = "/proc/self/fd";

bool rename_file(const char* from, const char* to, bool replace) {
  if (!replace) {
    if (renameat2(AT_FDCWD, from, AT_FDCWD, to, RENAME_NOREPLACE) == 0) return true;
    if (errno != EINVAL && errno != ENOSYS) return false;  // these say that the flag is unknown
  }
  return std::rename(from, to) == 0;
}

}  // namespace

OutputFile::OutputFile(std::filesystem::path path) : path_(std::move(path)) {
  struct stat found{};
  if (stat(path_.c_str(), &found) == 0) {
    if (S_ISDIR(found.st_mode)) fail_with(EISDIR);
    if (!S_ISREG(found.st_mode)) fail("cannot write {}: it is no regular file", path_.string());
  } else if (errno != ENOENT || !path_.has_filename()) {
    fail_with(errno);
  }
  const std::filesystem::path folder = path_.has_parent_path() ? path_.parent_path() : ".";
  temporary_ = folder / fmt::format("lockstep-{:08x}.partial", std::random_device{}());
  if (access(kOpenFiles, X_OK) == 0) {
    file_ = open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, kMode);
  }
  if (file_ >= 0) return;
  file_ = open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, kMode);
  if (file_ < 0) fail_with(errno);
  has_temporary_name_ = true;
}

OutputFile::~OutputFile() {
  close(file_);
  if (has_temporary_name_) unlink(temporary_.c_str());
}

void OutputFile::require_room(uint64_t bytes) const {
  struct statvfs disk{};
  // Some network file systems state no size at all.
  if (fstatvfs(file_, &disk) != 0 || disk.f_blocks == 0) return;
  const uint64_t free = uint64_t{disk.f_bavail} * disk.f_frsize;
  if (free < bytes) {
    fail("{} needs {}, but its disk has {} free", path_.string(), format_bytes(bytes),
         format_bytes(free));
  }
}

void OutputFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(file_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail_with(errno);
    if (written <= 0) continue;
    bytes = bytes.subspan(written);
    size_ += written;
  }
}

void OutputFile::publish(bool replace) {
  if (fsync(file_) != 0) fail_with(errno);
  if (!has_temporary_name_) {
    const std::string self = fmt::format("{}/{}", kOpenFiles, file_);
    if (linkat(AT_FDCWD, self.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
      fail_with(errno);
    }
    has_temporary_name_ = true;
  }
  if (!rename_file(temporary_.c_str(), path_.c_str(), replace)) fail_with(errno);
  has_temporary_name_ = false;
}

void OutputFile::fail_with(int error) const {
  fail("cannot write {}: {}", path_.string(), std::strerror(error));
}

}  // namespace lockstep
