#include "doctor/checks.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "backends/cpu/device.h"
#include "base/error.h"
#include "doctor/workloads.h"

namespace lockstep::doctor {
namespace {

using Names = std::vector<std::string_view>;
using Result = Finding::Result;

// For a row, as tests/ops allows against FP64.
constexpr double kFp16 = 3e-3;
constexpr double kChainedFp16 = 6e-3;  // where rounded results are multiplied again
constexpr double kCpuRoutes = 1.3e-2;  // last bits may tip a value to the next of its 8-bit levels
constexpr double kEightBits = 6e-2;    // against 16: about 1% a product, and twice that in SwiGLU

// How it shows that a route ran.
enum class Sign { kName, kFewerLaunches, kNone };

struct Check {
  std::string_view route;
  void (*workload)(Rig&);
  double tolerance = 0;   // against the portable kernels
  std::string_view twin;  // where this route works, its bits are wanted instead
  // One of them must work. Those that do are on with the route, and for a tolerance of zero also
  // without it.
  std::array<std::string_view, 3> needs;
  bool with_all = false;  // every route that works is on, for both sides
  Sign sign = Sign::kName;
  int prefill_activations = 16;
};

constexpr Check kChecks[] = {
    {.route = kPortable, .workload = every_op, .tolerance = kEightBits},
    {"avx512-vnni", every_op, kCpuRoutes},
    {"avx2", every_op, kCpuRoutes},
    {"neon-dotprod", every_op, kCpuRoutes},
    {"tensor-gemm", projections, kFp16},
    {.route = "fixed-k-gemm", .workload = wide_projections, .needs = {"tensor-gemm"}},
    {.route = "prefill-gemm",
     .workload = projections,
     .needs = {"tensor-gemm"},
     .sign = Sign::kFewerLaunches},
    {.route = "byte-gemm",
     .workload = projections,
     .tolerance = kEightBits,
     .needs = {"tensor-gemm"},
     .prefill_activations = 8},
    {"warp-gemm", projections, kFp16, "tensor-gemm"},
    {"grouped-gemm", experts, kChainedFp16},
    {"fused-gdn", gated_delta, kFp16},
    {"chunked-gdn", gated_delta, kChainedFp16},
    {.route = "fused-streams",
     .workload = streams,
     .tolerance = kFp16,
     .needs = {"tensor-gemm", "warp-gemm"}},
    {"split-attention", attention, kFp16},
    {.route = "flash-attention",
     .workload = attention,
     .tolerance = kFp16,
     .needs = {"split-attention"}},
    {"sparse-attention", sparse_attention, kFp16},
    {"block-attention", block_attention, kFp16},
    {.route = "fused-rotation",
     .workload = layers,
     .needs = {"tensor-gemm", "fused-gdn", "split-attention"},
     .with_all = true,
     .sign = Sign::kFewerLaunches},
    {.route = "overlap", .workload = layers, .with_all = true, .sign = Sign::kNone},
    {.route = "graphs", .workload = layers, .with_all = true, .sign = Sign::kNone},
};

bool has(std::span<const std::string_view> names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

// With only the routes that are named.
Readings measure(const Subject& subject, const Check& check, const Names& on) {
  DeviceOptions options = subject.options;
  options.prefill_activations = check.prefill_activations;
  options.routes_off.clear();
  for (const RouteInfo& route : subject.open(options)->routes()) {
    if (!has(on, route.name)) options.routes_off.push_back(route.name);
  }
  const std::unique_ptr<Device> device = subject.open(options);
  Rig rig(*device);
  check.workload(rig);
  return rig.take();
}

// A row that nearly cancels has the error of a usual one, so none counts as shorter than that.
double worst_row(const Reading& got, const Reading& wanted) {
  double all = 0;
  for (const double value : wanted.values) all += value * value;
  const double usual = all * wanted.width / static_cast<double>(wanted.values.size());
  double worst = 0;
  for (size_t first = 0; first < wanted.values.size(); first += wanted.width) {
    double errors = 0;
    double squares = 0;
    for (size_t i = first; i < first + wanted.width; ++i) {
      errors += std::pow(double{got.values[i]} - wanted.values[i], 2);
      squares += std::pow(double{wanted.values[i]}, 2);
    }
    const double error = std::sqrt(errors / std::max(squares, usual));
    if (!std::isfinite(error)) return std::numeric_limits<double>::infinity();
    worst = std::max(worst, error);
  }
  return worst;
}

void require_sign(const Check& check, const Readings& got, const Readings& wanted) {
  if (check.sign == Sign::kFewerLaunches && got.launches >= wanted.launches) {
    fail("it did not run: {} launches with it, and {} without", got.launches, wanted.launches);
  }
  for (const Reading& output : got.outputs) {
    if (check.sign == Sign::kName && output.route.find(check.route) == std::string::npos) {
      fail("it did not run: {} took {}", output.name, output.route);
    }
  }
}

void compare(const Readings& got, const Readings& wanted, std::string_view reference,
             Finding& finding) {
  const bool exact = finding.tolerance == 0;
  const auto bytes = [](const Reading& output) { return std::as_bytes(std::span(output.values)); };
  for (size_t i = 0; i < got.outputs.size(); ++i) {
    const Reading& output = got.outputs[i];
    const double difference = worst_row(output, wanted.outputs[i]);
    finding.difference = std::max(finding.difference.value_or(0), difference);
    if (std::isinf(difference)) fail("{} gave values that are not finite", output.name);
    if (exact && !std::ranges::equal(bytes(output), bytes(wanted.outputs[i]))) {
      fail("{} lacks the bits of {}: off by {:.1e}", output.name, reference, difference);
    }
    if (difference > finding.tolerance) {
      fail("{} is off by {:.1e} from {}, and {:.1e} is allowed", output.name, difference, reference,
           finding.tolerance);
    }
  }
  finding.result = Result::kPassed;
  finding.detail = exact ? fmt::format("the bits of {}", reference)
                         : fmt::format("{:.1e} from {}, of {:.1e} allowed", *finding.difference,
                                       reference, finding.tolerance);
}

void check_portable(const Subject& subject, const Check& check, Finding& finding) {
  const Readings got = measure(subject, check, {});
  const Subject host{cpu::open_device, {.threads = subject.options.threads}};
  const bool on_host = subject.open(host.options)->name() == host.open(host.options)->name();
  compare(got, on_host ? got : measure(host, check, {}), "the CPU's portable kernels", finding);
  if (on_host) finding = {finding.route, Result::kPassed, {}, 0, "finite results"};
}

// Empty if it can be used.
std::string why_unused(const Subject& subject, const Check& check, const Names& working) {
  const std::vector<RouteInfo> routes =
      subject
          .open({.multiprocessors = subject.options.multiprocessors,
                 .shared_bytes = subject.options.shared_bytes})
          ->routes();
  const auto route = std::ranges::find(routes, check.route, &RouteInfo::name);
  if (route == routes.end() || !route->usable) return "not for this device and build";
  if (turned_off(subject.options, check.route)) return "turned off";
  const std::span needs(check.needs.begin(), std::ranges::find(check.needs, ""));
  if (needs.empty() || std::ranges::find_first_of(needs, working) != needs.end()) return "";
  return fmt::format("needs {}", fmt::join(needs, " or "));
}

void check_tuned(const Subject& subject, const Check& check, const Names& working,
                 Finding& finding) {
  finding.detail = why_unused(subject, check, working);
  if (!finding.detail.empty()) return;
  Names on = working;
  std::erase_if(on,
                [&](std::string_view name) { return !check.with_all && !has(check.needs, name); });

  Names others = check.tolerance == 0 ? on : Names{};
  if (has(working, check.twin)) {
    others = {check.twin};
    finding.tolerance = 0;
  }
  const Readings wanted = measure(subject, check, others);
  on.push_back(check.route);
  const Readings got = measure(subject, check, on);
  require_sign(check, got, wanted);
  compare(got, wanted,
          others.empty()   ? "the portable kernels"
          : check.with_all ? "the other routes"
                           : others.front(),
          finding);
}

}  // namespace

std::vector<std::string_view> checked_routes() {
  Names names;
  for (const Check& check : kChecks) names.push_back(check.route);
  return names;
}

Finding check_route(const Subject& subject, std::string_view route,
                    std::span<const Finding> earlier) {
  Names working;
  for (const Finding& each : earlier) {
    if (each.result == Result::kPassed && each.route != kPortable) working.push_back(each.route);
  }
  const Check& check = *std::ranges::find(kChecks, route, &Check::route);
  Finding finding{.route = std::string(route), .tolerance = check.tolerance};
  try {
    if (route == kPortable) {
      check_portable(subject, check, finding);
    } else {
      check_tuned(subject, check, working, finding);
    }
  } catch (const std::exception& error) {
    finding.result = Result::kFailed;
    finding.detail = error.what();
  }
  return finding;
}

}  // namespace lockstep::doctor
