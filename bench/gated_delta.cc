// The cost of the 27B's Gated DeltaNet cores. `each` is the time of one layer.
//
//   prompt/LANES/ROWS       each lane reads ROWS more of its prompt
//   reply/LANES/ROWS        each lane has a token and ROWS - 1 drafts, and accepts half the last
#include <benchmark/benchmark.h>

#include <numeric>

#include "backends/cpu/device.h"
#include "backends/cuda/device.h"
#include "ops/gated_delta_spec.h"
#include "support/main.h"
#include "support/passes.h"

namespace lockstep {
namespace {

constexpr GatedDeltaShape kShape{16, 48};
constexpr int kLayers = 48;
constexpr int kPages = 256;
constexpr int kTimedPasses = 8;
constexpr Capacity kCapacity{.rows = 8192,
                             .outputs = 128,
                             .slots = 16,
                             .context = kPages * kPageTokens,
                             .pages = kPages,
                             .drafts = 7};

class Workload {
 public:
  explicit Workload(Device& device)
      : backend_(device.open(kCapacity)),
        in_(backend_->make_rows(kCapacity.rows, kShape.input_width())),
        out_(backend_->make_operand(kShape.output_width())),
        pages_(kPages) {
    std::iota(pages_.begin(), pages_.end(), 0);
    testing::Random random(1);
    const GatedDeltaSpec spec = testing::gated_delta::random_spec(random, kShape);
    for (int layer = 0; layer < kLayers; ++layer) ops_.push_back(backend_->make_gated_delta(spec));
    // Repeats some random rows, which is much quicker to make.
    const auto some = testing::normal_values(random, size_t{128} * kShape.input_width());
    std::vector<float> rows;
    rows.reserve(size_t{kCapacity.rows} * kShape.input_width());
    for (int row = 0; row < kCapacity.rows; row += 128)
      rows.insert(rows.end(), some.begin(), some.end());
    in_->write(rows);
    program_ = backend_->make_program([this](const Step& step) {
      for (const auto& op : ops_) op->run(step, *in_, *out_);
    });
  }

  void measure(benchmark::State& state, bool replying) {
    const Step step = equal_lanes(static_cast<int>(state.range(0)),
                                  static_cast<int>(state.range(1)), replying, pages_);
    time_passes(state, *program_, step, kLayers);
  }

 private:
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Rows> in_;
  std::unique_ptr<Operand> out_;
  std::vector<int32_t> pages_;
  std::vector<std::unique_ptr<GatedDelta>> ops_;
  std::unique_ptr<Program> program_;
};

}  // namespace

void run_benchmarks() {
  const auto device = cuda::why_unavailable() ? cpu::open_device({}) : cuda::open_device({});
  benchmark::AddCustomContext("device", device->name());
  Workload workload(*device);
  const auto add = [&](const char* name, bool replying) {
    const auto run = [&, replying](benchmark::State& state) { workload.measure(state, replying); };
    return benchmark::RegisterBenchmark(name, run)
        ->Iterations(kTimedPasses)
        ->UseRealTime()
        ->Unit(benchmark::kMillisecond);
  };
  add("prompt", false)->ArgsProduct({{1}, {512, 1024, 4096, 8192}})->Args({8, 512});
  add("reply", true)->ArgsProduct({{1, 4, 16}, {1, 8}});
  benchmark::RunSpecifiedBenchmarks();
}

}  // namespace lockstep
