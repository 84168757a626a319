// The cost of one attention layer, with its norms, cache writes and gate.
//
//   prompt/FORMAT/DEPTH/ROWS   a chunk behind DEPTH tokens; `flops` counts the causal products
//   reply/FORMAT/DEPTH/ROWS    a token and its drafts
//
// Those are the 27B's. With sparse/ before the format they are Flash-Next's: there `flops` leaves
// out the indexer, and a reply's few keys stay in L2, as they would not in the model.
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
#include "ops/indexer.h"
#include "support/main.h"

namespace lockstep {
namespace {

constexpr int kMostRows = 8192;
constexpr int kCaches = 2;  // take turns, so that L2 holds neither
constexpr int kLayers = 16;

struct Model {
  AttentionShape shape;
  int context;
};

constexpr Model kDense{{24, 4, 256, true}, 106'496};
constexpr Model kSparse{testing::indexed({24, 2, 256, true}, {4, 128, 512}), 262'144};

// Layers whose caches are full of one sequence.
class Layers {
 public:
  Layers(Device& device, const Model& model)
      : shape_(model.shape),
        pages_(model.context / kPageTokens),
        backend_(device.open(
            {kMostRows, kMaxTreeRows, 1, model.context, model.context / kPageTokens, 7})),
        in_(backend_->make_rows(kMostRows, shape_.input_width())),
        out_(backend_->make_operand(shape_.output_width())) {
    std::iota(pages_.begin(), pages_.end(), 0);
    testing::Random random(1);
    in_->write(testing::attention_rows(random, shape_, kMostRows));
    for (auto& op : ops_) op = backend_->make_attention(testing::attention_spec(shape_));
    const auto fill = backend_->make_program([this](const Step& step) {
      for (auto& op : ops_) op->store(step, *in_);
    });
    for (int depth = 0; depth < model.context; depth += kMostRows) {
      fill->run(step_of(depth, kMostRows, false));
    }
    program_ = backend_->make_program([this](const Step& step) {
      for (int i = 0; i < kLayers; ++i) ops_[i % kCaches]->run(step, *in_, *out_);
    });
  }

  bool are_of(const AttentionShape& shape) const {
    return shape_.format == shape.format && shape_.indexer.heads == shape.indexer.heads;
  }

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
    double pairs = 0;
    for (int position = depth; position < depth + rows; ++position) {
      pairs += shape_.indexer.heads > 0 ? Sight(shape_.indexer, position).keys : position + 1;
    }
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
  std::unique_ptr<Layers> layers;  // of one model and format at a time
  const auto add = [&](Model model, const char* name, KvFormat format, bool replying) {
    model.shape.format = format;
    const auto run = [&, model, replying](benchmark::State& state) {
      if (!layers || !layers->are_of(model.shape)) {
        layers.reset();
        layers = std::make_unique<Layers>(device, model);
      }
      layers->measure(state, replying);
    };
    const std::string title = fmt::format("{}/{}{}", replying ? "reply" : "prompt",
                                          model.shape.indexer.heads > 0 ? "sparse/" : "", name);
    return benchmark::RegisterBenchmark(title.c_str(), run)
        ->Iterations(replying ? 64 : 2)
        ->UseRealTime()
        ->Unit(benchmark::kMillisecond);
  };
  for (const auto& [name, format] :
       {std::pair{"q8", KvFormat::kQ8}, {"f16", KvFormat::kF16}, {"k3v8", KvFormat::kK3V8}}) {
    add(kDense, name, format, false)
        ->ArgsProduct({{0}, {512, 4096, 8192}})
        ->Args({4096, 4096})
        ->ArgsProduct({{99'968}, {50, 1024, 4096}});
    add(kDense, name, format, true)->ArgsProduct({{32'768}, {1, 8}});
    add(kSparse, name, format, false)->ArgsProduct({{0, 4096, 32'768, 258'048}, {4096}});
    add(kSparse, name, format, true)->ArgsProduct({{512, 8192, 32'768, 262'000}, {1, 8}});
  }
  benchmark::AddCustomContext("device", device.name());
  benchmark::RunSpecifiedBenchmarks();
}

}  // namespace

void run_benchmarks() {
  time_every_format(*(cuda::why_unavailable() ? cpu::open_device({}) : cuda::open_device({})));
}

}  // namespace lockstep
