// fuzz_TARGET FOLDER
//
// Runs a target on each file of its corpus, without libFuzzer. A file must be refused exactly if
// its name begins with "bad-", so a seed cannot cease to reach the code that it was made for.
#include <filesystem>

#include "base/error.h"
#include "base/mapped_file.h"
#include "support.h"

int main(int argc, char** argv) try {
  using namespace lockstep;
  if (argc != 2 || std::filesystem::is_empty(argv[1])) fail("give a folder of inputs");
  for (const std::filesystem::path& path : std::filesystem::directory_iterator(argv[1])) {
    fmt::print(stderr, "{}\n", path.string());
    const MappedFile file(path);
    bool refused = false;
    try {
      fuzz::run(file.text());
    } catch (const Error& error) {
      fmt::print(stderr, "  refused: {}\n", error.what());
      refused = true;
    }
    if (refused != path.filename().string().starts_with("bad-")) fail("its name says otherwise");
  }
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
