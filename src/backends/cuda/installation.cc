#include "backends/cuda/installation.h"

#include <algorithm>

#include "backends/cuda/card.h"
#include "base/error.h"

namespace lockstep::cuda {

std::vector<std::string> forgone_routes(const Gpu& gpu) {
  Card native = gpu.card;
  native.architecture = 10 * gpu.capability;
  native.hopper = gpu.capability == 90;
  const std::vector<RouteInfo> possible = Routes(native, {}).list();
  const std::vector<RouteInfo> present = Routes(gpu.card, {}).list();
  std::vector<std::string> names;
  for (size_t i = 0; i < possible.size(); ++i) {
    if (possible[i].usable && !present[i].usable) names.push_back(possible[i].name);
  }
  return names;
}

Card limited(Card card, const DeviceOptions& options) {
  const auto limit = [](int& value, int most, int least, const char* what) {
    if (most == 0) return;
    if (most < least) fail("a limit of {} {} is too low: the least is {}", most, what, least);
    value = std::min(value, most);
  };
  limit(card.multiprocessors, options.multiprocessors, 1, "multiprocessors");
  limit(card.shared_bytes, options.shared_bytes, kPortableSharedBytes, "bytes of shared memory");
  return card;
}

}  // namespace lockstep::cuda
