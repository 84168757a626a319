// Copies into, between and out of the device's spare memory.
#include <algorithm>
#include <future>
#include <random>

#include "support/targets.h"

namespace lockstep::testing {
namespace {

constexpr Capacity kCapacity{.rows = 8, .outputs = 8, .slots = 1, .context = 64, .pages = 1};
constexpr size_t kMiB = size_t{1} << 20;

class StoreTest : public DeviceTest {};

TEST_P(StoreTest, ThreadsReadBackAnyPartAtOnce) {
  std::vector<std::byte> bytes(17 * kMiB);
  std::ranges::generate(bytes, [random = std::minstd_rand(1)]() mutable {
    return static_cast<std::byte>(random() >> 8);
  });
  const auto backend = device().open(kCapacity);
  const auto first = backend->make_store(bytes.size()), second = backend->make_store(bytes.size());
  first->copy(first->region(), bytes);
  first->copy(second->region(), first->region());

  const auto read_back = [&](size_t offset) {
    for (const size_t size : {size_t{1}, 4 * kMiB, 4 * kMiB + 1, 8 * kMiB, 13 * kMiB - 3}) {
      std::vector<std::byte> expected(size + 1), got(size + 1);
      std::copy_n(bytes.data() + offset, size, expected.data());
      second->copy(std::span(got).first(size), second->region().subspan(offset, size));
      EXPECT_TRUE(got == expected) << size << " bytes from " << offset;
    }
  };
  auto other = std::async(std::launch::async, read_back, 4 * kMiB + 3);
  read_back(0);
  other.get();
}

LOCKSTEP_ON_EVERY_TARGET(StoreTest);

}  // namespace
}  // namespace lockstep::testing
