#include "doctor/checks.h"

#include <gmock/gmock.h>

#include <cmath>
#include <csignal>

#include "backends/cpu/device.h"
#include "backends/cuda/routes.h"
#include "base/error.h"
#include "doctor/advice.h"
#include "doctor/examination.h"
#include "ops/wrappers.h"
#include "support/targets.h"

namespace lockstep::testing {
namespace {

using doctor::Finding;
using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::Optional;
using Result = Finding::Result;

TEST(Checks, ExistForEveryRoute) {
  for (const auto& routes : {cuda::Routes({}, {}).list(), cpu::open_device({})->routes()}) {
    for (const RouteInfo& route : routes) {
      EXPECT_THAT(doctor::checked_routes(), Contains(route.name));
    }
  }
  const std::vector<RouteInfo> unknown{{.name = "new-gemm", .usable = true}};
  EXPECT_EQ(doctor::findings_for(unknown, {}).back().result, Result::kFailed);
}

// In this process, which may have used CUDA already.
class RouteChecksTest : public DeviceTest {};

TEST_P(RouteChecksTest, Pass) {
  std::vector<Finding> findings;
  for (const std::string_view route : doctor::checked_routes()) {
    findings.push_back(doctor::check_route({open_device}, route, findings));
    const Finding& finding = findings.back();
    EXPECT_NE(finding.result, Result::kFailed) << route << ": " << finding.detail;
    // A right kernel must leave room for another card's order of sums.
    EXPECT_LE(finding.difference.value_or(0), finding.tolerance / 2) << route;
  }
}

INSTANTIATE_TEST_SUITE_P(, RouteChecksTest, ::testing::Values(Target{.name = "cuda", .cuda = true}),
                         ::testing::PrintToStringParamName());

// A route of a pretended card: what it does to one value of each step's last row.
struct Pretence {
  std::string route;
  std::function<void(float&)> change = [](float&) {};
  bool shows = true;  // in Op::route()
};

class PretendedOp final : public Attention {
 public:
  PretendedOp(std::unique_ptr<Attention> inner, std::vector<Pretence> on)
      : inner_(std::move(inner)), on_(std::move(on)) {
    for (const Pretence& each : on_) route_ += each.shows ? each.route : "portable";
  }

  std::string_view route() const override { return route_; }
  void run(const Step& step, const Rows& in, Operand& out) override {
    inner_->run(step, in, out);
    std::vector<float> values = out.read(step.rows());
    for (const Pretence& each : on_) each.change(values.back());
    out.write(values);
  }

  void store(const Step& step, const Rows& in) override { inner_->store(step, in); }

 private:
  std::unique_ptr<Attention> inner_;
  std::vector<Pretence> on_;
  std::string route_;
};

// The CPU, with routes that act on its attention.
class PretendedCard final : public WrappedDevice {
 public:
  PretendedCard(Device& cpu, const std::vector<Pretence>& pretences, const DeviceOptions& options)
      : WrappedDevice(cpu) {
    for (const Pretence& each : pretences) {
      if (!turned_off(options, each.route)) on_.push_back(each);
      routes_.push_back({each.route, "", !turned_off(options, each.route)});
    }
  }

  std::string name() const override { return "card"; }
  std::vector<RouteInfo> routes() const override { return routes_; }
  std::unique_ptr<Backend> open(const Capacity& capacity) override {
    auto backend = std::make_unique<CardBackend>(WrappedDevice::open(capacity));
    backend->on = on_;
    return backend;
  }

 private:
  struct CardBackend : WrappedBackend {
    using WrappedBackend::WrappedBackend;

    std::unique_ptr<Attention> make_attention(const AttentionSpec& spec) override {
      return std::make_unique<PretendedOp>(WrappedBackend::make_attention(spec), on);
    }

    std::vector<Pretence> on;
  };

  std::vector<Pretence> on_;
  std::vector<RouteInfo> routes_;
};

doctor::Subject card_with(const std::vector<Pretence>& pretences) {
  const std::shared_ptr<Device> cpu = cpu::open_device({.threads = 1});
  return {[=](const DeviceOptions& options) {
            return std::make_unique<PretendedCard>(*cpu, pretences, options);
          },
          {.threads = 1}};
}

Finding check_alone(const Pretence& pretence) {
  return doctor::check_route(card_with({pretence}), pretence.route, {});
}

void expect_failure(const Finding& finding, const std::string& detail) {
  EXPECT_EQ(finding.result, Result::kFailed) << finding.route;
  EXPECT_THAT(finding.detail, HasSubstr(detail));
}

TEST(Checks, PassRoundingAndFindOneWrongValue) {
  const Finding rounded = check_alone({"sparse-attention", [](float& x) { x *= 1.001F; }});
  EXPECT_EQ(rounded.result, Result::kPassed) << rounded.detail;
  EXPECT_GT(rounded.difference, 0);
  expect_failure(check_alone({"sparse-attention", [](float& x) { x += 0.1F; }}), "is off by");
  expect_failure(check_alone({"sparse-attention", [](float& x) { x = NAN; }}), "not finite");
}

TEST(Checks, WantEqualBitsWhereARoutePromisesThem) {
  EXPECT_EQ(check_alone({"graphs"}).result, Result::kPassed);
  expect_failure(check_alone({"graphs", [](float& x) { x += 0.01F; }}), "lacks the bits");
}

TEST(Checks, NoticeARouteThatDidNotRun) {
  expect_failure(check_alone({.route = "sparse-attention", .shows = false}), "did not run");
  const std::vector<Finding> earlier{{"split-attention", Result::kPassed}};
  expect_failure(doctor::check_route(card_with({{"fused-rotation"}}), "fused-rotation", earlier),
                 "did not run");
}

TEST(Checks, FindAFaultOfThePortableKernels) {
  doctor::Subject subject = card_with({{"graphs", [](float& x) { x += 10; }}});
  subject.open = [open = subject.open](const DeviceOptions&) { return open({}); };
  const Finding finding = doctor::check_route(subject, doctor::kPortable, {});
  expect_failure(finding, "from the CPU's");
  EXPECT_THAT(doctor::route_advice({&finding, 1}, {}, true), Optional(HasSubstr("--device cpu")));
}

// As with CUDA, nothing works in a process after the first fault.
TEST(Examination, GoesOnAfterFaultsAndCrashes) {
  const auto faulted = std::make_shared<bool>();
  doctor::Subject subject = card_with({{"split-attention",
                                        [=](float&) {
                                          *faulted = true;
                                          fail("an illegal access");
                                        }},
                                       {"flash-attention"},
                                       {"sparse-attention", [](float&) { std::raise(SIGKILL); }},
                                       {"overlap", [](float& x) { x = NAN; }},
                                       {"graphs"}});
  subject.open = [=, open = subject.open](const DeviceOptions& options) {
    if (*faulted) fail("an earlier fault");
    return open(options);
  };
  subject.options.routes_off = {"overlap"};
  const std::vector<Finding> found =
      doctor::findings_for(subject.open({})->routes(), doctor::examine(subject));
  ASSERT_EQ(found.size(), 6);
  EXPECT_EQ(found[0].result, Result::kPassed) << found[0].detail;
  expect_failure(found[1], "an illegal access");
  EXPECT_EQ(found[2].detail, "needs split-attention");
  expect_failure(found[3], "crashed");
  EXPECT_EQ(found[4].detail, "turned off");
  EXPECT_EQ(found[5].result, Result::kPassed) << found[5].detail;
  EXPECT_THAT(doctor::route_advice(found, subject.options.routes_off, true),
              Optional(HasSubstr("--disable-route overlap,split-attention,sparse-attention ")));
}

}  // namespace
}  // namespace lockstep::testing
