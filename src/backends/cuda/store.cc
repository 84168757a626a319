#include "backends/cuda/store.h"

#include <algorithm>
#include <mutex>

#include "backends/cuda/runtime.h"

namespace lockstep::cuda {
namespace {

constexpr size_t kPieceBytes = size_t{4} << 20;

bool is_on_device(const void* address) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, address), "look up an address");
  return attributes.type == cudaMemoryTypeDevice;
}

class DeviceStore final : public Store {
 public:
  explicit DeviceStore(size_t bytes) : bytes_(bytes), passage_(std::min(bytes, kPieceBytes)) {}

  Region region() const override { return {bytes_.data(), bytes_.size()}; }

  void copy(std::span<std::byte> to, std::span<const std::byte> from) override {
    if (from.size() > kPieceBytes && holds(from) && !is_on_device(to.data())) {
      download(to, from);
    } else {
      cuda::copy(to.data(), from.data(), from.size());
    }
  }

 private:
  bool holds(std::span<const std::byte> part) const {
    return part.data() >= bytes_.data() && part.data() < bytes_.data() + bytes_.size();
  }

  // While the driver fills pageable memory, no thread can launch a kernel for the first time.
  void download(std::span<std::byte> to, std::span<const std::byte> from) {
    const std::lock_guard lock(passing_);
    for (size_t done = 0; done < from.size(); done += kPieceBytes) {
      const size_t size = std::min(kPieceBytes, from.size() - done);
      cuda::copy(passage_.data(), from.data() + done, size);
      std::copy_n(passage_.data(), size, to.data() + done);
    }
  }

  DeviceArray<std::byte> bytes_;
  PinnedArray<std::byte> passage_;
  std::mutex passing_;
};

}  // namespace

std::unique_ptr<Store> make_store(size_t bytes) { return std::make_unique<DeviceStore>(bytes); }

}  // namespace lockstep::cuda
