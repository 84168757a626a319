// The five calls are spelled out here, since not every toolkit has nvml.h.
#include "backends/cuda/profiler/sensors.h"

namespace lockstep::cuda {
namespace {

constexpr int kMultiprocessorClock = 1;  // NVML_CLOCK_SM

// Whether the function is there, and succeeded.
template <class... Arguments>
bool call(SharedLibrary& library, const char* name, Arguments... arguments) {
  int (*function)(Arguments...) = nullptr;
  library.find(function, name);
  return function != nullptr && function(arguments...) == 0;
}

}  // namespace

CardSensors::CardSensors(const char* bus_id) : started_(call(library_, "nvmlInit_v2")) {
  if (!started_ || !call(library_, "nvmlDeviceGetHandleByPciBusId_v2", bus_id, &card_)) {
    card_ = nullptr;
  }
}

CardSensors::~CardSensors() {
  if (started_) call(library_, "nvmlShutdown");
}

Profiler::Sensors CardSensors::read() {
  Profiler::Sensors sensors;
  if (card_ == nullptr) return sensors;
  unsigned value = 0;
  if (call(library_, "nvmlDeviceGetClockInfo", card_, kMultiprocessorClock, &value)) {
    sensors.megahertz = value;
  }
  if (call(library_, "nvmlDeviceGetPowerUsage", card_, &value)) sensors.watts = 1e-3 * value;
  return sensors;
}

}  // namespace lockstep::cuda
