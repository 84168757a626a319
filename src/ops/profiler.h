// What a back end can tell of where its time goes. It is made only to profile.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace lockstep {

// It serves one Program.
class Profiler {
 public:
  // A kernel, or a whole op where there are no kernels. Spans may overlap.
  struct Span {
    int64_t start = 0;  // as now() counts
    int64_t end = 0;
    std::string_view kernel;  // its symbol, which lasts as long as the profiler; or empty
    // A library's kernel, which end_op() has not counted. It follows a span of the same op.
    bool foreign = false;
  };

  // Each is absent where it cannot be read.
  struct Sensors {
    std::optional<double> megahertz;
    std::optional<double> watts;
  };

  // In nanoseconds.
  static int64_t now() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  virtual ~Profiler() = default;

  // Around each op of a pass, whether or not spans are being collected. The second returns how many
  // the op gives.
  virtual void begin_op() = 0;
  virtual int end_op() = 0;
  // Of the step that ran last. One that was replayed has the key of the step that it repeats.
  virtual int pass_key() = 0;

  // Both between steps. The result has the spans of the steps since start(), in any order.
  virtual void start() = 0;
  virtual std::vector<Span> stop() = 0;

  virtual Sensors read_sensors() = 0;
};

}  // namespace lockstep
