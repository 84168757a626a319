// The cost of the projections at each row count, on random weights that no cache holds.
//
//   layers/TYPE/ROWS        the 27B's 64 layers without their mixers' cores: 256 launches
//   matrix/OUTxIN/ROWS      one of a drafter's Q8_0 matrices; `each` is the time of one product
//   prefill/TYPE/PART/ROWS  a prompt through those layers, or through one of their four matrices
//   bytes/..., warp/...     the same with 8-bit activations, and without `tensor-gemm`
#include <benchmark/benchmark.h>
#include <fmt/core.h>

#include <array>
#include <chrono>
#include <numeric>

#include "backends/cpu/device.h"
#include "backends/cuda/device.h"
#include "support/main.h"
#include "support/values.h"
#include "support/weights.h"

namespace lockstep {
namespace {

constexpr int kMostReplyRows = 128, kMostPromptRows = 4096;
constexpr int kTimedPasses = 16;
constexpr size_t kPastTheCache = size_t{256} << 20;
constexpr std::array kLayerMatrices{"input", "output", "gated", "down"};
constexpr int kAllMatrices = -1;

std::unique_ptr<Device> open_device(const DeviceOptions& options) {
  return cuda::why_unavailable() ? cpu::open_device({}) : cuda::open_device(options);
}

// A backend, and a pass over ops that it made.
class Workload {
 public:
  using Build = std::function<void(Workload&)>;

  Workload(const DeviceOptions& options, int most_rows, const Build& build)
      : most_rows_(most_rows),
        pages_(most_rows / kPageTokens),
        device_(open_device(options)),
        backend_(
            device_->open({most_rows, kMostReplyRows, 1, most_rows, most_rows / kPageTokens})) {
    std::iota(pages_.begin(), pages_.end(), 0);
    build(*this);
    program_ = backend_->make_program([this](const Step& step) {
      for (const Product* product : pass_) product->run(step);
    });
    // Those operands that the ops write get their values.
    choose(kAllMatrices);
    program_->run(step_of(most_rows));
  }

  // Two layers' weights take turns.
  void add_layers(DType type, int layers) {
    constexpr int kWidth = 5120, kMixerInput = 16384, kMixerOutput = 6144, kHidden = 17408;
    Tensor input = repeated_weights(random_, type, kMixerInput, kWidth);
    Tensor output = repeated_weights(random_, type, kWidth, kMixerOutput);
    Tensor up = repeated_weights(random_, type, kHidden, kWidth);
    Tensor down = repeated_weights(random_, type, kWidth, kHidden);
    const Norm norm{std::vector<float>(kWidth, 1), 1e-6F};
    const std::shared_ptr residual = backend_->make_rows(most_rows_, kWidth);
    const std::shared_ptr projected = backend_->make_rows(most_rows_, kMixerInput);
    const std::shared_ptr normed = backend_->make_operand(kWidth);
    const std::shared_ptr hidden = backend_->make_operand(kHidden);
    const auto mixed = operand(kMixerOutput);
    residual->write(values(kWidth));
    for (int layer = 0; layer < 2; ++layer) {
      // As in a calibrated file, each projection has column scales of its own.
      for (Tensor* matrix : {&input, &output, &up, &down}) {
        if (type != DType::kMQ4V2) break;
        matrix->column_scales =
            testing::random_column_scales(random_, static_cast<int>(matrix->columns));
      }
      add(backend_->make_projection({&input, 1}, {}), size_of(input), normed, projected);
      add(backend_->make_residual_projection(output, norm), size_of(output), mixed, residual,
          normed);
      add(backend_->make_gated_projection(up, up), 2 * size_of(up), normed, hidden);
      add(backend_->make_residual_projection(down, norm), size_of(down), hidden, residual, normed);
    }
    products_ = layers * 4;
  }

  void add_copies(int rows, int columns) {
    const Tensor matrix = repeated_weights(random_, DType::kQ8_0, rows, columns);
    const auto x = operand(columns);
    const std::shared_ptr out = backend_->make_rows(most_rows_, rows);
    for (size_t bytes = 0; bytes < kPastTheCache; bytes += matrix.bytes.size()) {
      add(backend_->make_projection({&matrix, 1}, {}), size_of(matrix), x, out);
    }
    products_ = round_up<int>(64, ops_.size());
  }

  // A card slows down once it reaches its power limit, so a second of the same work comes first.
  void measure(benchmark::State& state, int matrix) {
    const int rows = static_cast<int>(state.range(0));
    const Step step = step_of(rows);
    choose(matrix);
    const auto warm = std::chrono::steady_clock::now() + std::chrono::seconds(1);
    while (std::chrono::steady_clock::now() < warm) program_->run(step);
    while (state.KeepRunning()) program_->run(step);
    state.counters["each"] = benchmark::Counter(
        products_, benchmark::Counter::kIsIterationInvariantRate | benchmark::Counter::kInvert);
    double operations = 0;
    for (const Product* product : pass_) operations += 2 * product->weights * rows;
    state.counters["TFLOP"] = {operations / 1e12, benchmark::Counter::kIsIterationInvariantRate};
  }

 private:
  struct Product {
    std::function<void(const Step&)> run;
    double weights;
  };

  static double size_of(const Tensor& matrix) {
    return static_cast<double>(matrix.rows * matrix.columns);
  }

  Step step_of(int rows) const {
    return {.tokens = std::vector<Token>(rows), .lanes = {{.rows = rows, .pages = pages_}}};
  }

  // A pass goes round the ops, or round one of each layer's.
  void choose(int matrix) {
    pass_.clear();
    for (size_t i = 0; std::ssize(pass_) < products_; ++i) {
      if (matrix != kAllMatrices && static_cast<int>(i % kLayerMatrices.size()) != matrix) continue;
      pass_.push_back(&ops_[i % ops_.size()]);
    }
  }

  template <class Kind, class... Arguments>
  void add(std::unique_ptr<Kind> op, double weights,
           const std::shared_ptr<Arguments>&... arguments) {
    const auto run = [=, op = std::shared_ptr(std::move(op))](const Step& step) {
      op->run(step, *arguments...);
    };
    ops_.push_back({run, weights});
  }

  // Zeros would draw less power, and so run faster. The rows repeat, which is quicker to make.
  std::vector<float> values(int width) {
    const auto some = testing::normal_values(random_, size_t{kMostReplyRows} * width);
    std::vector<float> all;
    for (int row = 0; row < most_rows_; row += kMostReplyRows) {
      all.insert(all.end(), some.begin(), some.end());
    }
    return all;
  }

  std::shared_ptr<Operand> operand(int width) {
    std::shared_ptr x = backend_->make_operand(width);
    x->write(values(width));
    return x;
  }

  testing::Random random_{1};
  int most_rows_;
  std::vector<int32_t> pages_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Backend> backend_;
  std::vector<Product> ops_;
  int products_ = 0;  // in a pass
  std::vector<const Product*> pass_;
  std::unique_ptr<Program> program_;
};

// Holds one workload at a time, made when its first benchmark runs.
class Suite {
 public:
  void add(const std::string& name, const std::vector<int64_t>& rows,
           const Workload::Build& build) {
    add(name, "", rows, kAllMatrices, {}, kMostReplyRows, build);
  }

  void add_prompts(const std::string& name, DType type, const DeviceOptions& options) {
    const std::vector<int64_t> rows{512, 1024, 2048, kMostPromptRows};
    const auto build = [=](Workload& workload) { workload.add_layers(type, 4); };
    add(name, "/layers", rows, kAllMatrices, options, kMostPromptRows, build);
    for (int matrix = 0; matrix < std::ssize(kLayerMatrices); ++matrix) {
      add(name, fmt::format("/{}", kLayerMatrices[matrix]), rows, matrix, options, kMostPromptRows,
          build);
    }
  }

 private:
  void add(const std::string& name, const std::string& part, const std::vector<int64_t>& rows,
           int matrix, const DeviceOptions& options, int most_rows, const Workload::Build& build) {
    const auto run = [=, this](benchmark::State& state) {
      if (name != loaded_) {
        workload_.reset();
        workload_ = std::make_unique<Workload>(options, most_rows, build);
        loaded_ = name;
      }
      workload_->measure(state, matrix);
    };
    benchmark::RegisterBenchmark((name + part).c_str(), run)
        ->ArgsProduct({rows})
        ->Iterations(kTimedPasses)
        ->UseRealTime()
        ->Unit(benchmark::kMillisecond);
  }

  std::string loaded_;
  std::unique_ptr<Workload> workload_;
};

}  // namespace

void run_benchmarks() {
  benchmark::AddCustomContext("device", open_device({})->name());
  Suite suite;
  std::vector<int64_t> rows{1};
  for (int count = 8; count <= kMostReplyRows; count += 8) rows.push_back(count);
  for (const TypeTraits& type : kTypes) {
    suite.add(fmt::format("layers/{}", type.name), rows,
              [&](Workload& workload) { workload.add_layers(type.type, 64); });
    suite.add_prompts(fmt::format("prefill/{}", type.name), type.type, {});
    suite.add_prompts(fmt::format("bytes/{}", type.name), type.type, {.prefill_activations = 8});
    suite.add_prompts(fmt::format("warp/{}", type.name), type.type,
                      {.routes_off = {"tensor-gemm"}});
  }
  constexpr std::array<std::pair<int, int>, 4> kShapes{
      {{256, 5120}, {1280, 5120}, {5120, 4096}, {5120, 25600}}};
  for (const auto& shape : kShapes) {
    suite.add(fmt::format("matrix/{}x{}", shape.first, shape.second), {8, 32, 64},
              [=](Workload& workload) { workload.add_copies(shape.first, shape.second); });
  }
  benchmark::RunSpecifiedBenchmarks();
}

}  // namespace lockstep
