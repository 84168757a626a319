#include "ops/profiler.h"

#include <cstdlib>
#include <fstream>
#include <string>

#include "backends/cpu/ops.h"

namespace lockstep::cpu {
namespace {

class HostProfiler final : public Profiler {
 public:
  void begin_op() override { start_ = now(); }
  int end_op() override {
    if (collecting_) spans_.push_back({start_, now()});
    return 1;
  }
  int pass_key() override { return 0; }

  void start() override { collecting_ = true; }
  std::vector<Span> stop() override {
    collecting_ = false;
    return std::exchange(spans_, {});
  }

  // The fastest core is taken to be one that works. Linux shows the power only to root.
  Sensors read_sensors() override {
    Sensors sensors;
    std::ifstream file("/proc/cpuinfo");
    for (std::string line; std::getline(file, line);) {
      if (!line.starts_with("cpu MHz")) continue;
      const double megahertz = std::strtod(line.c_str() + (line.find(':') + 1), nullptr);
      if (megahertz > sensors.megahertz.value_or(0)) sensors.megahertz = megahertz;
    }
    return sensors;
  }

 private:
  bool collecting_ = false;
  int64_t start_ = 0;
  std::vector<Span> spans_;
};

}  // namespace

std::unique_ptr<Profiler> make_profiler(Context& /*context*/) {
  return std::make_unique<HostProfiler>();
}

}  // namespace lockstep::cpu
