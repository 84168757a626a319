// The cost of a mixture of experts at real shapes, with its residual and norm. `each` is the time
// of one layer.
//
//   MODEL/ROWS      up to 128 rows are replies of up to 8 rows each, and more are a prompt
#include "ops/experts.h"

#include <benchmark/benchmark.h>

#include <cmath>
#include <numeric>

#include "backends/cpu/device.h"
#include "backends/cuda/device.h"
#include "support/main.h"
#include "support/passes.h"
#include "support/weights.h"

namespace lockstep {
namespace {

struct ExpertsModel {
  const char* name;
  int width;
  ExpertsShape shape;
  DType gated, down;
};

constexpr ExpertsModel kModels[] = {
    {"35b-a3b", 2048, {256, 8, 512, 512}, DType::kQ4_K, DType::kQ4_K},
    {"flash-next", 2560, {512, 10, 640, 640}, DType::kQ4_K, DType::kIQ4_NL}};
constexpr int kTimedPasses = 8;
constexpr int kPages = 65;
constexpr Capacity kCapacity{.rows = 4096,
                             .outputs = 128,
                             .slots = 16,
                             .context = kPages * kPageTokens,
                             .pages = kPages,
                             .drafts = 7};

ExpertsSpec random_spec(testing::Random& random, const ExpertsModel& model) {
  const auto weights = [&](int experts, int hidden) {
    const Tensor gated = repeated_weights(random, model.gated, experts * hidden, model.width);
    return ExpertWeights{gated, gated,
                         repeated_weights(random, model.down, experts * model.width, hidden)};
  };
  // As trained, in BF16.
  const auto router = [&](size_t rows) {
    auto values = testing::normal_values(random, rows * model.width, 1 / std::sqrt(model.width));
    for (float& value : values) value = bf16_to_float(float_to_bf16(value));
    return values;
  };
  return {model.shape,
          router(model.shape.count),
          router(1),
          weights(model.shape.count, model.shape.hidden),
          weights(1, model.shape.shared_hidden),
          {std::vector<float>(model.width, 1), 1e-6F}};
}

// A pass goes round `copies` of the weights.
class Workload {
 public:
  Workload(Device& device, const ExpertsModel& model, int copies, int layers)
      : layers_(layers),
        backend_(device.open(kCapacity)),
        x_(backend_->make_operand(model.width)),
        normed_(backend_->make_operand(model.width)),
        residual_(backend_->make_rows(kCapacity.rows, model.width)),
        ops_(copies),
        pages_(kPages) {
    std::iota(pages_.begin(), pages_.end(), 0);
    testing::Random random(1);
    const ExpertsSpec spec = random_spec(random, model);
    for (auto& op : ops_) op = backend_->make_experts(spec);
    x_->write(testing::normal_values(random, size_t{kCapacity.rows} * model.width));
    program_ = backend_->make_program([this](const Step& step) {
      for (int i = 0; i < layers_; ++i) ops_[i % ops_.size()]->add(step, *x_, *residual_, *normed_);
    });
  }

  void measure(benchmark::State& state) {
    const int rows = static_cast<int>(state.range(0));
    const bool replying = rows <= kCapacity.outputs;
    const int lanes = replying ? divide_up(rows, kCapacity.drafts + 1) : 1;
    time_passes(state, *program_, equal_lanes(lanes, rows / lanes, replying, pages_), layers_);
  }

 private:
  int layers_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Operand> x_, normed_;
  std::unique_ptr<Rows> residual_;
  std::vector<std::unique_ptr<Experts>> ops_;
  std::vector<int32_t> pages_;
  std::unique_ptr<Program> program_;
};

}  // namespace

void run_benchmarks() {
  const bool cuda = !cuda::why_unavailable();
  const auto device = cuda ? cuda::open_device({}) : cpu::open_device({});
  benchmark::AddCustomContext("device", device->name());
  std::unique_ptr<Workload> workload;
  const ExpertsModel* loaded = nullptr;
  for (const ExpertsModel& model : kModels) {
    const auto run = [&](benchmark::State& state) {
      if (std::exchange(loaded, &model) != &model) {
        workload.reset();
        // What one row reads of eight layers is more than a card's cache holds.
        workload = std::make_unique<Workload>(*device, model, cuda ? 8 : 2, cuda ? 48 : 2);
      }
      workload->measure(state);
    };
    benchmark::RegisterBenchmark(model.name, run)
        ->ArgsProduct({{1, 8, 16, 128, 512, kCapacity.rows}})
        ->Iterations(kTimedPasses)
        ->UseRealTime()
        ->Unit(benchmark::kMillisecond);
  }
  benchmark::RunSpecifiedBenchmarks();
}

}  // namespace lockstep
