#pragma once

#include <cstddef>
#include <cstdio>
#include <memory>
#include <span>
#include <string>

namespace lockstep {

// A file in TMPDIR that is written once and then read in the same order. It has no name, so it
// goes with the process, however that ends.
class ScratchFile {
 public:
  // Takes its whole room at once, or fails.
  explicit ScratchFile(size_t bytes);

  void write(std::span<const std::byte> bytes);
  void rewind();
  void read(std::span<std::byte> bytes);

 private:
  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  [[noreturn]] void give_up(int error) const;

  size_t bytes_;
  std::string folder_;
  std::unique_ptr<std::FILE, Close> file_;
};

}  // namespace lockstep
