// The guards and the advice, for cards that need not be here.
#include <gmock/gmock.h>

#include "backends/cuda/installation.h"
#include "base/error.h"
#include "doctor/advice.h"

namespace lockstep::testing {
namespace {

using cuda::Card;
using cuda::Installation;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::Optional;
using ::testing::UnorderedElementsAre;
using Names = std::vector<std::string>;

constexpr Card kH100{900, true, 132, 227 << 10};
constexpr Card kRtx3090{860, false, 82, 99 << 10};
constexpr Card kRtx5090{1200, false, 170, 99 << 10};
constexpr Card kT4{750, false, 40, 64 << 10};

// Those that `card` has and `other` lacks.
Names more_routes(const Card& card, const Card& other = {}) {
  const std::vector<RouteInfo> others = cuda::Routes(other, {}).list();
  Names names;
  for (size_t i = 0; const RouteInfo& route : cuda::Routes(card, {}).list()) {
    if (!others[i++].usable && route.usable) names.push_back(route.name);
  }
  return names;
}

TEST(Guards, GiveWgmmaToHopperAlone) {
  EXPECT_THAT(more_routes(kRtx5090, kRtx3090), ElementsAre("overlap"));
  EXPECT_THAT(more_routes(kH100, kRtx5090),
              UnorderedElementsAre("tensor-gemm", "fixed-k-gemm", "prefill-gemm", "byte-gemm",
                                   "flash-attention"));
  EXPECT_THAT(more_routes(kT4), IsEmpty());
}

TEST(Guards, CloseARouteThatTheLimitsLeaveNoRoomFor) {
  const auto under = [](const DeviceOptions& options) { return cuda::limited(kH100, options); };
  EXPECT_EQ(more_routes(under({.shared_bytes = 99 << 10})), more_routes(kRtx5090));
  EXPECT_EQ(more_routes(under({.multiprocessors = 1})), more_routes(kRtx5090));
  EXPECT_THAT(more_routes(under({.shared_bytes = 96 << 10})), ElementsAre("overlap"));
}

TEST(Limits, OnlyLower) {
  const Card card = cuda::limited(kRtx3090, {.multiprocessors = 40, .shared_bytes = 1 << 20});
  EXPECT_EQ(card.multiprocessors, 40);
  EXPECT_EQ(card.shared_bytes, kRtx3090.shared_bytes);
  EXPECT_THROW(cuda::limited(kH100, {.multiprocessors = -1}), Error);
  EXPECT_THROW(cuda::limited(kH100, {.shared_bytes = 99}), Error);
}

Installation running(int capability, Card card, int architecture) {
  card.architecture = architecture;
  card.hopper = card.hopper && architecture == 900;
  return {.toolkit = 13000, .driver = 13000, .gpu = cuda::Gpu{"card", capability, 0, card}};
}

TEST(GpuAdvice, NamesTheBuildOnlyWhereItWouldAddARoute) {
  using doctor::gpu_advice;
  EXPECT_EQ(gpu_advice(running(90, kH100, 900)), std::nullopt);
  EXPECT_EQ(gpu_advice(running(89, kRtx3090, 860)), std::nullopt);
  EXPECT_EQ(gpu_advice(running(120, kRtx5090, 900)), std::nullopt);
  EXPECT_EQ(gpu_advice(running(75, kT4, 700)), std::nullopt);
  EXPECT_THAT(gpu_advice(running(86, kRtx3090, 750)),
              Optional(AllOf(HasSubstr("kernels for sm_75"), HasSubstr("ARCHITECTURES=86"))));
  EXPECT_THAT(gpu_advice(running(90, kH100, 860)), Optional(HasSubstr("ARCHITECTURES=90a")));
  EXPECT_THAT(gpu_advice(running(120, kRtx5090, 750)), Optional(HasSubstr("CUDA 12.8")));
}

TEST(GpuAdvice, FollowsTheObstacle) {
  const auto expect = [](Installation found, const auto& advice, bool wasted) {
    found.obstacle = "no";
    EXPECT_THAT(doctor::gpu_advice(found), Optional(advice));
    EXPECT_EQ(doctor::wastes_gpu(found), wasted);
  };
  expect({}, HasSubstr("CUDA toolkit"), false);
  expect({.toolkit = 12040}, HasSubstr("a driver for CUDA 12.4"), false);
  expect({.toolkit = 13000, .driver = 12080}, HasSubstr("is for CUDA 12.8"), true);
  expect({.toolkit = 12090, .driver = 12040}, HasSubstr("CUDA_VISIBLE_DEVICES"), false);
  expect(running(61, {}, 0), HasSubstr("--device cpu"), true);
  expect(running(70, {}, 0), AllOf(HasSubstr("with CUDA 12:"), Not(HasSubstr("driver"))), true);
  Installation behind = running(86, {}, 0);
  behind.toolkit = 13010;
  expect(behind, HasSubstr("a driver for CUDA 13.1"), true);
}

}  // namespace
}  // namespace lockstep::testing
