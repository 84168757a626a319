// NVTX ranges, which Nsight's tools show. With no tool attached, each end tests one pointer.
#pragma once

namespace lockstep::cuda {

class NamedRange {
 public:
  explicit NamedRange(const char* name);
  ~NamedRange();
  NamedRange(const NamedRange&) = delete;
  NamedRange& operator=(const NamedRange&) = delete;

  // Ends the thread's innermost range, and begins another in its place.
  static void go_on_as(const char* name);
};

}  // namespace lockstep::cuda
