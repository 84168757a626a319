// The cost of one of the 27B's attention layers, with its norms, cache writes and gate.
//
//   prompt/FORMAT/DEPTH/ROWS   a chunk behind DEPTH tokens; `flops` counts the causal products
//   reply/FORMAT/DEPTH/ROWS    a token and its drafts
//
// `each` is the time of one layer.
#include <benchmark/benchmark.h>
#include <fmt/core.h>

#include <array>
#include <chrono>
#include <numeric>

#include "backends/cpu/device.h"
#include "backends/cuda/device.h"
#include "ops/attention_reference.h"
#include "support/main.h"

namespace lockstep {
namespace {

constexpr int kMostRows = 8192;
constexpr int kContext = 106'496;
constexpr int kCaches = 2;  // take turns, so that L2 holds neither
constexpr int kLayers = 16;

// Layers whose caches are full of one sequence.
class Layers {
 public:
  Layers(Device& device, KvFormat format)
      : shape_{24, 4, 256, true, format},
        pages_(kContext / kPageTokens),
        backend_(device.open({kMostRows, kMaxTreeRows, 1, kContext, kContext / kPageTokens, 7})),
        in_(backend_->make_rows(kMostRows, shape_.input_width())),
        out_(backend_->make_operand(shape_.output_width())) {
    std::iota(pages_.begin(), pages_.end(), 0);
    testing::Random random(1);
    in_->write(testing::attention_rows(random, shape_, kMostRows));
    for (auto& op : ops_) op = backend_->make_attention(testing::attention_spec(shape_));
    const auto fill = backend_->make_program([this](const Step& step) {
      for (auto& op : ops_) op->store(step, *in_);
    });
    for (int depth = 0; depth < kContext; depth += kMostRows) {
      fill->run(step_of(depth, kMostRows, false));
    }
    program_ = backend_->make_program([this](const Step& step) {
      for (int i = 0; i < kLayers; ++i) ops_[i % kCaches]->run(step, *in_, *out_);
    });
  }

  KvFormat format() const { return shape_.format; }

  // A prompt brings the card to its power limit, so a second of the same work comes first.
  void measure(benchmark::State& state, bool replying) {
    using std::chrono::steady_clock;
    const int depth = static_cast<int>(state.range(0));
    const int rows = static_cast<int>(state.range(1));
    const Step step = step_of(depth, rows, replying);
    const auto warm = steady_clock::now() + std::chrono::milliseconds(replying ? 100 : 1000);
    while (steady_clock::now() < warm) program_->run(step);
    while (state.KeepRunning()) program_->run(step);

    using benchmark::Counter;
    const double pairs = rows * (depth + (rows + 1) / 2.0);
    state.counters["each"] = {kLayers, Counter::kIsIterationInvariantRate | Counter::kInvert};
    state.counters["flops"] = {4 * pairs * shape_.output_width() * kLayers,
                               Counter::kIsIterationInvariantRate};
  }

 private:
  Step step_of(int depth, int rows, bool replying) const {
    return {.tokens = std::vector<Token>(rows),
            .lanes = {{.position = depth, .rows = rows, .pages = pages_, .replying = replying}}};
  }

  AttentionShape shape_;
  std::vector<int32_t> pages_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Rows> in_;
  std::unique_ptr<Operand> out_;
  std::array<std::unique_ptr<Attention>, kCaches> ops_;
  std::unique_ptr<Program> program_;
};

void time_every_format(Device& device) {
  std::unique_ptr<Layers> layers;  // of one format at a time
  const auto add = [&](const char* name, KvFormat format, bool replying) {
    const auto run = [&, format, replying](benchmark::State& state) {
      if (!layers || layers->format() != format) {
        layers.reset();
        layers = std::make_unique<Layers>(device, format);
      }
      layers->measure(state, replying);
    };
    const std::string title = fmt::format("{}/{}", replying ? "reply" : "prompt", name);
    return benchmark::RegisterBenchmark(title.c_str(), run)
        ->Iterations(replying ? 64 : 2)
        ->UseRealTime()
        ->Unit(benchmark::kMillisecond);
  };
  for (const auto& [name, format] :
       {std::pair{"q8", KvFormat::kQ8}, {"f16", KvFormat::kF16}, {"k3v8", KvFormat::kK3V8}}) {
    add(name, format, false)
        ->ArgsProduct({{0}, {512, 4096, 8192}})
        ->Args({4096, 4096})
        ->ArgsProduct({{99'968}, {50, 1024, 4096}});
    add(name, format, true)->ArgsProduct({{32'768}, {1, 8}});
  }
  benchmark::AddCustomContext("device", device.name());
  benchmark::RunSpecifiedBenchmarks();
}

}  // namespace

void run_benchmarks() {
  time_every_format(*(cuda::why_unavailable() ? cpu::open_device({}) : cuda::open_device({})));
}

}  // namespace lockstep
