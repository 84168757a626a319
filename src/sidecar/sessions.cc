#include "sidecar/sessions.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "sidecar/self_check.h"

namespace lockstep::sidecar {
namespace {

// For the library's own handles and kernels' code.
constexpr size_t kLibraryBytes = size_t{64} << 20;

}  // namespace

Sessions::Sessions(std::string path, const Capacity& capacity, std::unique_ptr<Memory> memory)
    : path_(std::move(path)), capacity_(capacity), memory_(std::move(memory)) {}

Session* Sessions::find(const Shape& shape, std::string_view obstacle) {
  for (const auto& [known, session] : decided_) {
    if (same_shape(known, shape)) return session.get();
  }
  return decided_.emplace_back(shape, start(shape, obstacle)).second.get();
}

std::unique_ptr<Session> Sessions::start(const Shape& shape, std::string_view obstacle) {
  try {
    const LockstepSidecar& library = load_library(path_);
    check_advertised(library, shape);
    if (!obstacle.empty()) fail("{}", obstacle);
    auto session = std::make_unique<Session>(library, shape, capacity_, *memory_);
    self_check(*session, *memory_);
    return session;
  } catch (const Error& error) {
    log::warning("the attention sidecar {} is not used: {}", path_, error.what());
    return nullptr;
  }
}

size_t device_bytes(const std::string& path, const Capacity& capacity) {
  if (path.empty()) return 0;
  try {
    const LockstepSidecar& library = load_library(path);
    size_t most = 0;
    for (const Shape& shape : advertised_shapes(library)) {
      most = std::max(most, Session::bytes(library, shape, capacity));
    }
    return most + kLibraryBytes;
  } catch (const Error&) {
    return 0;
  }
}

}  // namespace lockstep::sidecar
