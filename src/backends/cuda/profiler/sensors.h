// A card's clock and power, by the driver's NVML library if it is there.
#pragma once

#include "backends/cuda/profiler/library.h"
#include "ops/profiler.h"

namespace lockstep::cuda {

class CardSensors {
 public:
  // NVML numbers the cards in its own way, so they go by their place on the PCI bus.
  explicit CardSensors(const char* bus_id);
  ~CardSensors();
  CardSensors(const CardSensors&) = delete;
  CardSensors& operator=(const CardSensors&) = delete;

  Profiler::Sensors read();

 private:
  SharedLibrary library_{"libnvidia-ml.so.1"};
  bool started_ = false;
  void* card_ = nullptr;
};

}  // namespace lockstep::cuda
