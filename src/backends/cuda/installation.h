// The build, the driver and the first visible GPU, whether or not they work together.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "backends/cuda/routes.h"

namespace lockstep::cuda {

struct Gpu {
  std::string name;
  int capability = 0;  // 86 is 8.6
  size_t memory_bytes = 0;
  Card card;  // all zero if none of this build's kernels run
};

// Versions of CUDA are as in CUDART_VERSION: 12040 is 12.4.
struct Installation {
  int toolkit = 0;            // zero in a build without CUDA
  std::string architectures;  // LOCKSTEP_CUDA_ARCHITECTURES, with commas
  int driver = 0;             // the newest CUDA that it knows; zero without a driver
  std::optional<Gpu> gpu;
  std::optional<std::string> obstacle;  // as why_unavailable()
};

Installation survey();

// The routes that kernels which were compiled for this very card would add.
std::vector<std::string> forgone_routes(const Gpu& gpu);

// The card as DeviceOptions::multiprocessors and shared_bytes leave it. Fails on a limit that no
// card has.
Card limited(Card card, const DeviceOptions& options);

}  // namespace lockstep::cuda
