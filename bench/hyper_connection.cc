// The cost of Qwen3.8-Flash-Next's hyper-connections. `each` is the time of one call.
//
//   write/TYPE/ROWS         on CUDA this is the kernel that writes and norms, as run() launches it
//   run/TYPE/ROWS           a write and a whole read
//
// Up to 16 rows are a reply, and more are a prompt.
#include <benchmark/benchmark.h>

#include <numeric>

#include "backends/cpu/device.h"
#include "backends/cuda/device.h"
#include "ops/hyper_connection_spec.h"
#include "support/main.h"
#include "support/passes.h"

namespace lockstep {
namespace {

constexpr StreamShape kShape{4, 2560, 320};
constexpr int kLayers = 96;  // each with weights of its own, so that no cache holds them
constexpr int kTimedPasses = 8;
constexpr int kPages = 65;
constexpr Capacity kCapacity{.rows = 4096,
                             .outputs = kMaxTreeRows,
                             .slots = 1,
                             .context = kPages * kPageTokens,
                             .pages = kPages,
                             .drafts = kMaxDrafts};

void measure(benchmark::State& state, Device& device, DType type, bool reads) {
  const int rows = static_cast<int>(state.range(0));
  const auto backend = device.open(kCapacity);
  testing::Random random(1);
  const HyperConnectionSpec spec = testing::random_hyper_connection(random, kShape, type, type);
  std::vector<std::unique_ptr<HyperConnection>> ops(kLayers);
  for (auto& op : ops) op = backend->make_hyper_connection(spec);
  const auto branch = backend->make_rows(rows, kShape.width);
  const auto values = backend->make_rows(rows, kShape.values());
  const auto gates = backend->make_rows(rows, kShape.count);
  const auto x = backend->make_operand(kShape.width);
  branch->write(testing::normal_values(random, size_t{kShape.width} * rows));
  const auto program = backend->make_program([&](const Step& step) {
    for (const auto& op : ops) {
      reads ? op->run(step, *branch, {*values, *gates}, *x)
            : op->write(step, *branch, {*values, *gates});
    }
  });
  std::vector<int32_t> pages(kPages);
  std::iota(pages.begin(), pages.end(), 0);
  time_passes(state, *program, equal_lanes(1, rows, rows <= kMaxTreeRows, pages), kLayers);
}

}  // namespace

void run_benchmarks() {
  const auto device = cuda::why_unavailable() ? cpu::open_device({}) : cuda::open_device({});
  benchmark::AddCustomContext("device", device->name());
  const auto add = [&](const std::string& name, DType type, bool reads) {
    const auto run = [&, type, reads](benchmark::State& state) {
      measure(state, *device, type, reads);
    };
    benchmark::RegisterBenchmark((name + std::string(traits(type).name)).c_str(), run)
        ->ArgsProduct({{1, 16, kCapacity.rows}})
        ->Iterations(kTimedPasses)
        ->UseRealTime()
        ->Unit(benchmark::kMillisecond);
  };
  add("write/", DType::kBF16, false);
  add("run/", DType::kBF16, true);
  add("run/", DType::kQ8_0, true);
  benchmark::RunSpecifiedBenchmarks();
}

}  // namespace lockstep
