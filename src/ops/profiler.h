#pragma once

namespace lockstep {

class Profiler {
 public:
  virtual ~Profiler() = default;
};

}  // namespace lockstep
