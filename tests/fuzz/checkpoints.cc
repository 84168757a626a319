#include "checkpoints.h"

#include <cstdlib>
#include <fstream>

#include "base/error.h"
#include "base/log.h"
#include "formats/checkpoint.h"
#include "formats/codec.h"
#include "support.h"
#include "support/plain_tensor.h"

namespace lockstep::fuzz {

namespace fs = std::filesystem;

const fs::path& scratch_folder() {
  static const struct Folder {
    Folder() {
      std::string name = fs::temp_directory_path() / "lockstep-fuzz-XXXXXX";
      check(mkdtemp(name.data()) != nullptr, "a temporary folder can be made");
      path = name;
    }
    ~Folder() {
      std::error_code ignored;
      fs::remove_all(path, ignored);
    }

    fs::path path;
  } folder;
  return folder.path;
}

fs::path put_file(std::string_view name, std::string_view bytes) {
  fs::path path = scratch_folder() / name;
  fs::remove(path);
  if (bytes.empty()) return path;
  std::ofstream file(path, std::ios::binary);
  check((file << bytes).flush().good(), "the input can be written");
  return path;
}

void read_model(const fs::path& path) try {
  const auto checkpoint = Checkpoint::open(path);
  for (const auto& [name, info] : checkpoint->tensors()) {
    const Tensor tensor = read_plain(*checkpoint, name);
    check(tensor.type == info.type && tensor.rows == info.rows && tensor.columns == info.columns,
          "a tensor is read as it is listed");
    check(tensor.bytes.size() == info.size_bytes(), "a tensor's bytes fill its shape");
    decode(tensor);
  }
  checkpoint->companion("tokenizer.json");
} catch (const Error& error) {
  check(log::printable(error.what()) == error.what(), "a refusal is one printable line");
  throw;
}

}  // namespace lockstep::fuzz
