// Timelines as a file in Chrome's JSON trace format, which Perfetto opens.
#pragma once

#include <filesystem>
#include <string_view>

#include "base/output_file.h"
#include "engine/profile/timeline.h"

namespace lockstep::profile {

class TraceFile {
 public:
  // Fails at once if the file cannot be written.
  explicit TraceFile(std::filesystem::path path);

  // Each timeline appears as a process of this name.
  void add(std::string_view title, const Timeline& timeline);
  // Until then, a file of that name is left as it is.
  void publish();

 private:
  void write(std::string_view text) { file_.write(std::as_bytes(std::span(text))); }

  OutputFile file_;
  int64_t origin_ = Profiler::now();
  int timelines_ = 0;
};

}  // namespace lockstep::profile
