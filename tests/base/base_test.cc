#include <gmock/gmock.h>

#include <atomic>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/log.h"
#include "base/mapped_file.h"
#include "base/numbers.h"
#include "base/thread_pool.h"
#include "base/units.h"

namespace lockstep {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

TEST(Numbers, EveryFiniteHalfSurvivesTheRoundTrip) {
  for (uint32_t bits = 0; bits < 0x10000; ++bits) {
    if ((bits & 0x7C00) != 0x7C00) {
      ASSERT_EQ(float_to_f16(f16_to_float(bits)), bits);
    }
  }
  EXPECT_EQ(f16_to_float(0x3C00), 1);
  EXPECT_EQ(f16_to_float(0x8001), -0x1p-24F);
  EXPECT_TRUE(std::isinf(f16_to_float(float_to_f16(65520))));
}

TEST(Numbers, HalfwayValuesRoundToEven) {
  for (uint16_t bits = 0; bits < 0x7BFF; ++bits) {
    const float halfway = (f16_to_float(bits) + f16_to_float(bits + 1)) / 2;
    ASSERT_EQ(float_to_f16(halfway), bits + bits % 2);
  }
  EXPECT_EQ(float_to_bf16(1 + 0x1p-8F), 0x3F80);
  EXPECT_EQ(float_to_bf16(1 + 3 * 0x1p-8F), 0x3F82);
}

TEST(ThreadPool, VisitsEachIndexOnce) {
  ThreadPool pool(3);
  for (int count = 0; count < 300; ++count) {
    std::vector<int> visits(count);
    pool.for_each(count, [&](int64_t index, int thread) { visits[index] += thread < 3 ? 1 : 2; });
    ASSERT_EQ(visits, std::vector<int>(count, 1));
  }
}

TEST(MappedFile, NamesTheFileAndTheCause) {
  EXPECT_THAT([] { MappedFile("no/such.gguf"); },
              ThrowsMessage<Error>(HasSubstr("no/such.gguf: No such file")));
  EXPECT_THAT([] { MappedFile("."); }, ThrowsMessage<Error>(HasSubstr("directory")));
}

TEST(Log, TextCannotStartALineOrSteerTheTerminal) {
  EXPECT_EQ(log::printable("a\nb\x1b[2Jé"), "a\\x0ab\\x1b[2Jé");
}

TEST(Units, BytesTakeTheNearestBinaryUnit) {
  EXPECT_EQ(format_bytes(1023), "1023 B");
  EXPECT_EQ(format_bytes(uint64_t{3} << 29), "1.5 GiB");
}

}  // namespace
}  // namespace lockstep
