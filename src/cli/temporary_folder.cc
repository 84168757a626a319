#include "cli/temporary_folder.h"

#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "base/error.h"

namespace lockstep::cli {

TemporaryFolder::TemporaryFolder(const std::filesystem::path& parent)
    : path_(parent / "lockstep-XXXXXX") {
  std::error_code error;
  std::filesystem::create_directories(parent, error);
  if (!error && mkdtemp(path_.data()) == nullptr) error.assign(errno, std::generic_category());
  if (error) fail("cannot make a folder in {}: {}", parent.string(), error.message());
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace lockstep::cli
