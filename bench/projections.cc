// The cost of the projections at each row count, on random weights that no cache holds.
//
//   layers/TYPE/ROWS        the 27B's 64 layers without their mixers' cores: 256 launches
//   matrix/OUTxIN/ROWS      one of a drafter's Q8_0 matrices; `each` is the time of one product
#include <benchmark/benchmark.h>
#include <fmt/core.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <cstring>

#include "backends/cpu/device.h"
#include "backends/cuda/device.h"
#include "support/values.h"

namespace lockstep {
namespace {

constexpr int kMostRows = 128;
constexpr int kTimedPasses = 16;
constexpr size_t kPastTheCache = size_t{256} << 20;
constexpr std::array<int32_t, 2> kPages{0, 1};

// A backend, and a pass over ops that it made.
class Workload {
 public:
  using Build = std::function<void(Workload&)>;

  Workload(Device& device, const Build& build)
      : backend_(device.open({kMostRows, kMostRows, 1, kMostRows, kPages.size()})) {
    build(*this);
    program_ = backend_->make_program([this](const Step& step) {
      for (int i = 0; i < products_; ++i) ops_[i % ops_.size()](step);
    });
  }

  // Two layers' weights take turns.
  void add_layers(DType type) {
    constexpr int kWidth = 5120, kMixerInput = 16384, kMixerOutput = 6144, kHidden = 17408;
    const Tensor input = weights(type, kMixerInput, kWidth);
    const Tensor output = weights(type, kWidth, kMixerOutput);
    const Tensor up = weights(type, kHidden, kWidth);
    const Tensor down = weights(type, kWidth, kHidden);
    const Norm norm{std::vector<float>(kWidth, 1), 1e-6F};
    const std::shared_ptr residual = backend_->make_rows(kMostRows, kWidth);
    const std::shared_ptr projected = backend_->make_rows(kMostRows, kMixerInput);
    const auto normed = operand(kWidth), mixed = operand(kMixerOutput), hidden = operand(kHidden);
    residual->write(testing::normal_values(random_, size_t{kMostRows} * kWidth));
    for (int layer = 0; layer < 2; ++layer) {
      add(backend_->make_projection({&input, 1}, {}), normed, projected);
      add(backend_->make_residual_projection(output, norm), mixed, residual, normed);
      add(backend_->make_gated_projection(up, up), normed, hidden);
      add(backend_->make_residual_projection(down, norm), hidden, residual, normed);
    }
    products_ = 64 * 4;
  }

  void add_copies(int rows, int columns) {
    const Tensor matrix = weights(DType::kQ8_0, rows, columns);
    const auto x = operand(columns);
    const std::shared_ptr out = backend_->make_rows(kMostRows, rows);
    for (size_t bytes = 0; bytes < kPastTheCache; bytes += matrix.bytes.size()) {
      add(backend_->make_projection({&matrix, 1}, {}), x, out);
    }
    products_ = round_up<int>(64, ops_.size());
  }

  // A card slows down once it reaches its power limit, so a second of the same work comes first.
  void measure(benchmark::State& state) {
    const int rows = static_cast<int>(state.range(0));
    const Step step{.tokens = std::vector<Token>(rows), .lanes = {{.rows = rows, .pages = kPages}}};
    const auto warm = std::chrono::steady_clock::now() + std::chrono::seconds(1);
    while (std::chrono::steady_clock::now() < warm) program_->run(step);
    while (state.KeepRunning()) program_->run(step);
    state.counters["each"] = benchmark::Counter(
        products_, benchmark::Counter::kIsIterationInvariantRate | benchmark::Counter::kInvert);
  }

 private:
  template <class Kind, class... Arguments>
  void add(std::unique_ptr<Kind> op, const std::shared_ptr<Arguments>&... arguments) {
    ops_.push_back([=, op = std::shared_ptr(std::move(op))](const Step& step) {
      op->run(step, *arguments...);
    });
  }

  // Zeros would draw less power, and so run faster.
  std::shared_ptr<Operand> operand(int width) {
    std::shared_ptr x = backend_->make_operand(width);
    x->write(testing::normal_values(random_, size_t{kMostRows} * width));
    return x;
  }

  // Repeats 128 random rows, which is much quicker to make.
  Tensor weights(DType type, int rows, int columns) {
    const Tensor tile = testing::random_tensor(random_, type, 128, columns);
    const TensorInfo info{type, rows, columns};
    const auto bytes = std::make_shared<std::vector<std::byte>>(info.size_bytes());
    for (int row = 0; row < rows; ++row) {
      std::memcpy(&(*bytes)[row * info.row_bytes()], tile.row(row % 128).data(), info.row_bytes());
    }
    return {info, *bytes, bytes};
  }

  testing::Random random_{1};
  std::unique_ptr<Backend> backend_;
  std::vector<std::function<void(const Step&)>> ops_;
  int products_ = 0;  // in a pass, which goes round the ops
  std::unique_ptr<Program> program_;
};

// Holds one workload at a time, made when its first benchmark runs.
class Suite {
 public:
  explicit Suite(Device& device) : device_(device) {}

  void add(const std::string& name, const std::vector<int64_t>& rows,
           const Workload::Build& build) {
    const auto run = [this, name, build](benchmark::State& state) {
      if (name != loaded_) {
        workload_.reset();
        workload_ = std::make_unique<Workload>(device_, build);
        loaded_ = name;
      }
      workload_->measure(state);
    };
    benchmark::RegisterBenchmark(name.c_str(), run)
        ->ArgsProduct({rows})
        ->Iterations(kTimedPasses)
        ->UseRealTime()
        ->Unit(benchmark::kMillisecond);
  }

 private:
  Device& device_;
  std::string loaded_;
  std::unique_ptr<Workload> workload_;
};

void run_benchmarks() {
  const auto device = cuda::why_unavailable() ? cpu::open_device({}) : cuda::open_device({});
  benchmark::AddCustomContext("device", device->name());
  Suite suite(*device);
  std::vector<int64_t> rows{1};
  for (int count = 8; count <= kMostRows; count += 8) rows.push_back(count);
  for (const TypeTraits& type : kTypes) {
    suite.add(fmt::format("layers/{}", type.name), rows,
              [&](Workload& workload) { workload.add_layers(type.type); });
  }
  constexpr std::array<std::pair<int, int>, 4> kShapes{
      {{256, 5120}, {1280, 5120}, {5120, 4096}, {5120, 25600}}};
  for (const auto& shape : kShapes) {
    suite.add(fmt::format("matrix/{}x{}", shape.first, shape.second), {8, 32, 64},
              [=](Workload& workload) { workload.add_copies(shape.first, shape.second); });
  }
  benchmark::RunSpecifiedBenchmarks();
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  try {
    lockstep::run_benchmarks();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
