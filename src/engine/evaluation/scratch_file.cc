#include "engine/evaluation/scratch_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "base/error.h"
#include "base/units.h"

namespace lockstep {

ScratchFile::ScratchFile(size_t bytes) : bytes_(bytes) {
  const char* variable = std::getenv("TMPDIR");
  folder_ = variable != nullptr && *variable != '\0' ? variable : "/tmp";
  std::string path = folder_ + "/lockstep-XXXXXX";
  const int descriptor = mkstemp(path.data());
  if (descriptor < 0) give_up(errno);
  unlink(path.c_str());
  file_.reset(fdopen(descriptor, "w+b"));
  if (!file_) give_up(errno);
  if (const int error = posix_fallocate(descriptor, 0, static_cast<off_t>(bytes))) give_up(error);
}

void ScratchFile::write(std::span<const std::byte> bytes) {
  if (std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) != bytes.size()) give_up(errno);
}

void ScratchFile::rewind() {
  if (std::fseek(file_.get(), 0, SEEK_SET) != 0) give_up(errno);
}

void ScratchFile::read(std::span<std::byte> bytes) {
  if (std::fread(bytes.data(), 1, bytes.size(), file_.get()) != bytes.size()) give_up(errno);
}

void ScratchFile::give_up(int error) const {
  fail(
      "cannot keep a temporary file of {} in {}: {}; set TMPDIR to a folder with room, or use "
      "fewer --windows",
      format_bytes(bytes_), folder_, std::strerror(error));
}

}  // namespace lockstep
