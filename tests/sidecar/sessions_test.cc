#include "sidecar/sessions.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "sidecar/libraries.h"

namespace lockstep::testing {
namespace {

using sidecar::Sessions;
using sidecar::Shape;
using ::testing::HasSubstr;
using ::testing::internal::CaptureStderr;
using ::testing::internal::GetCapturedStderr;

constexpr Shape kShape{4, 2, 64};
constexpr Capacity kCapacity{.rows = 1, .context = 1};

class HostMemory final : public sidecar::Memory {
 public:
  explicit HostMemory(size_t room) : room_(room) {}

  std::shared_ptr<std::byte> allocate(size_t bytes) override {
    if (bytes > room_) fail("there is no room");
    const auto block = std::make_shared<std::vector<std::byte>>(bytes);
    return {block, block->data()};
  }
  void copy(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }
  void* stream() override { return nullptr; }

 private:
  size_t room_;
};

Sessions sessions_of(const std::string& path, const Capacity& capacity = kCapacity,
                     size_t room = SIZE_MAX) {
  return {path, capacity, std::make_unique<HostMemory>(room)};
}

// What is logged while three layers ask, which must be one line.
std::string refusal(Sessions sessions, const Shape& shape = kShape,
                    std::string_view obstacle = {}) {
  CaptureStderr();
  for (int layer = 0; layer < 3; ++layer) EXPECT_EQ(sessions.find(shape, obstacle), nullptr);
  std::string log = GetCapturedStderr();
  EXPECT_EQ(std::ranges::count(log, '\n'), 1) << log;
  EXPECT_THAT(log, HasSubstr("the attention sidecar "));
  return log;
}

std::string refusal_of_fake(const std::string& fault) {
  return refusal(sessions_of(fake_sidecar(fault)));
}

TEST(SidecarTest, ASoundOneServesEveryLayerInSilence) {
  Sessions sessions = sessions_of(fake_sidecar("none"));
  CaptureStderr();
  const sidecar::Session* first = sessions.find(kShape);
  const sidecar::Session* other = sessions.find({2, 1, 32});
  EXPECT_EQ(GetCapturedStderr(), "");
  ASSERT_TRUE(first != nullptr && other != nullptr);
  EXPECT_NE(first, other);
  EXPECT_EQ(sessions.find(kShape), first);
}

TEST(SidecarTest, RefusesAMissingFile) {
  EXPECT_THAT(refusal_of_fake("absent"), HasSubstr("No such file"));
}

TEST(SidecarTest, DoesNotSearchTheSystemForABareName) {
  EXPECT_THAT(refusal(sessions_of("libm.so.6")), HasSubstr("No such file"));
}

TEST(SidecarTest, RefusesAFileThatIsNoLibrary) {
  EXPECT_THAT(refusal(sessions_of(LOCKSTEP_TEST_DATA "/pocket/README.md")),
              HasSubstr("it cannot be loaded"));
}

TEST(SidecarTest, RefusesAMissingSymbol) {
  EXPECT_THAT(refusal_of_fake("no_table"), HasSubstr("it does not export lockstep_sidecar\n"));
}

TEST(SidecarTest, RefusesAnotherAbi) {
  EXPECT_THAT(refusal_of_fake("other_abi"), HasSubstr("it has ABI 2, and this program has ABI 1"));
}

TEST(SidecarTest, RefusesANullFunction) {
  EXPECT_THAT(refusal_of_fake("null_function"), HasSubstr("a field that is null"));
}

TEST(SidecarTest, RefusesAShapeThatIsNotAdvertised) {
  for (const Shape& shape : {Shape{8, 2, 64}, Shape{4, 1, 64}, Shape{4, 2, 32}}) {
    EXPECT_THAT(refusal(sessions_of(fake_sidecar("none")), shape),
                HasSubstr(fmt::format("heads are {}/{}x{}, and it was built for 2/1x32, 4/2x64",
                                      shape.query_heads, shape.kv_heads, shape.head_size)));
  }
}

TEST(SidecarTest, RefusesForTheCallersReason) {
  EXPECT_THAT(refusal(sessions_of(fake_sidecar("none")), kShape, "the card is too old"),
              HasSubstr("is not used: the card is too old"));
}

TEST(SidecarTest, RefusesWithoutMemory) {
  EXPECT_THAT(refusal(sessions_of(fake_sidecar("none"), kCapacity, 1000)),
              HasSubstr("there is no room"));
}

TEST(SidecarTest, PassesOnWhyALibraryCannotStart) {
  EXPECT_THAT(refusal_of_fake("refusing"), HasSubstr("failed to start: no engine for this card\n"));
}

TEST(SidecarTest, RefusesOneWhoseCallsFail) {
  EXPECT_THAT(refusal_of_fake("failing"), HasSubstr("failed: it gave no reason"));
}

TEST(SidecarTest, RefusesWrongAnswers) {
  EXPECT_THAT(refusal_of_fake("idle"), HasSubstr("self-check: in causal attention, the output"));
  EXPECT_THAT(refusal_of_fake("top_left"),
              HasSubstr("self-check: in causal attention, the output"));
  EXPECT_THAT(refusal_of_fake("log2"), HasSubstr("self-check: in causal attention, the log-sum"));
}

TEST(SidecarTest, PlannedMemoryIsEnoughAndDoesNotGrowWithTheContext) {
  const std::string path = fake_sidecar("none");
  const Capacity capacity{.rows = 8192, .context = 2 * sidecar::kSlabKeys};
  const size_t planned = sidecar::device_bytes(path, capacity);
  EXPECT_NE(sessions_of(path, capacity, planned).find(kShape), nullptr);
  EXPECT_GT(planned, sidecar::device_bytes(path, kCapacity));
  EXPECT_EQ(planned, sidecar::device_bytes(path, {.rows = 8192, .context = 1 << 20}));
}

TEST(SidecarTest, PlansNothingAndSaysNothingWithoutALibrary) {
  CaptureStderr();
  EXPECT_EQ(sidecar::device_bytes("", kCapacity), 0);
  EXPECT_EQ(sidecar::device_bytes(fake_sidecar("other_abi"), kCapacity), 0);
  EXPECT_EQ(GetCapturedStderr(), "");
}

TEST(SidecarTest, SlabsCoverTheKeysAndTheLastHoldsTheRows) {
  for (const int most_rows : {64, 8192, sidecar::kSlabKeys}) {
    Sessions sessions = sessions_of(fake_sidecar("none"), {.rows = most_rows, .context = 1 << 17});
    const sidecar::Session& session = *sessions.find({2, 1, 32});
    for (int position = 0; position < 1 << 16; position += 61) {
      for (const int rows : {1, 63, most_rows}) {
        sidecar::Slab slab;
        while (!slab.last) {
          slab = session.slab_at({.position = position, .rows = rows}, slab.first + slab.keys);
          ASSERT_TRUE(slab.keys > 0 && slab.keys <= session.limits().keys);
          ASSERT_TRUE(slab.first % kPageTokens == 0 && slab.first <= position);
        }
        ASSERT_EQ(slab.first + slab.keys, position + rows);
      }
    }
  }
}

}  // namespace
}  // namespace lockstep::testing
