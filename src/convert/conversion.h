// From a 16- or 32-bit model to a quantised file. docs/quantize.md has the mixes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>

#include "base/output_file.h"
#include "convert/mix.h"
#include "formats/gguf_keys.h"
#include "formats/statistics.h"

namespace lockstep {

class Conversion {
 public:
  // In values. It may throw, to stop the work.
  using Progress = std::function<void(int64_t done, int64_t total)>;

  // Reads headers only. Fails, with the reason, unless `source` is a model or a drafter that is not
  // quantised, and that the mix's container can describe.
  Conversion(const std::filesystem::path& source, const Mix& mix, bool calibrated);

  const Checkpoint& source() const { return *source_; }
  const MixedTypes& types() const { return types_; }
  // Of the result, without its header.
  uint64_t tensor_bytes() const;

  // Holds one tensor at a time. The bytes are the same on any number of threads; zero is every
  // core.
  void write(OutputFile& file, const InputStatistics& statistics, int threads,
             const Progress& progress) const;

 private:
  Mix mix_;
  std::unique_ptr<Checkpoint> source_;
  MixedTypes types_;
  StoredKeys keys_;  // of a GGUF file
};

}  // namespace lockstep
