#include "ops/profiler.h"

#include <array>
#include <map>

#include "backends/cuda/ops.h"
#include "backends/cuda/profiler/kernel_log.h"
#include "backends/cuda/profiler/sensors.h"

namespace lockstep::cuda {
namespace {

std::string bus_id() {
  std::array<char, 32> text{};
  check(cudaDeviceGetPCIBusId(text.data(), text.size(), 0), "query the GPU");
  return text.data();
}

class DeviceProfiler final : public Profiler {
 public:
  // CUPTI is attached before any graph is made.
  explicit DeviceProfiler(const Context& context) : context_(context), sensors_(bus_id().c_str()) {
    open_kernel_log();
  }

  void begin_op() override { launches_before_ = context_.launches(); }
  int end_op() override { return context_.launches() - launches_before_; }
  // A Program keeps a graph for each StepBounds.
  int pass_key() override {
    return keys_.try_emplace(context_.given_bounds(), static_cast<int>(keys_.size())).first->second;
  }

  void start() override { start_kernel_log(); }
  std::vector<Span> stop() override { return stop_kernel_log(); }

  Sensors read_sensors() override { return sensors_.read(); }

 private:
  const Context& context_;
  CardSensors sensors_;
  int launches_before_ = 0;
  std::map<StepBounds, int> keys_;
};

}  // namespace

std::unique_ptr<Profiler> make_profiler(Context& context) {
  return std::make_unique<DeviceProfiler>(context);
}

}  // namespace lockstep::cuda
