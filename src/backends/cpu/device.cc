#include "backends/cpu/device.h"

#include <algorithm>
#include <chrono>
#include <fstream>
#include <string>
#include <utility>

#include "backends/cpu/ops.h"
#include "base/error.h"
#include "ops/experts.h"
#include "ops/hyper_connection.h"
#include "ops/ngram.h"
#include "ops/profiler.h"
#include "ops/routes.h"

namespace lockstep::cpu {
namespace {

constexpr size_t kMebibyte = size_t{1} << 20;

class HostProgram final : public Program {
 public:
  explicit HostProgram(Pass pass) : pass_(std::move(pass)) {}

  void run(const Step& step) override { pass_(step); }

 private:
  Pass pass_;
};

class HostStore final : public Store {
 public:
  explicit HostStore(size_t bytes) : size_(bytes), bytes_(bytes > 0 ? map_zeros(bytes) : nullptr) {}

  Region region() const override { return {bytes_.get(), size_}; }
  void copy(std::span<std::byte> to, std::span<const std::byte> from) override {
    std::ranges::copy(from, to.begin());
  }

 private:
  size_t size_;
  std::shared_ptr<std::byte[]> bytes_;
};

class HostBackend final : public Backend {
 public:
  HostBackend(const Kernels& kernels, const Capacity& capacity, int threads)
      : context_{kernels, capacity, ThreadPool(threads)} {}

  std::unique_ptr<Rows> make_rows(int rows, int width) override {
    return std::make_unique<HostRows>(context_.arena, rows, width);
  }
  std::unique_ptr<Operand> make_operand(int width) override {
    return std::make_unique<HostOperand>(context_.kernels, context_.arena, context_.capacity.rows,
                                         width);
  }
  std::unique_ptr<Projection> make_projection(std::span<const Tensor> parts,
                                              std::span<const float> bias) override {
    return cpu::make_projection(context_, parts, bias);
  }
  std::unique_ptr<GatedProjection> make_gated_projection(const Tensor& gate,
                                                         const Tensor& up) override {
    return cpu::make_gated_projection(context_, gate, up);
  }
  std::unique_ptr<ResidualProjection> make_residual_projection(const Tensor& weights,
                                                               const Norm& norm) override {
    return cpu::make_residual_projection(context_, weights, norm);
  }
  std::shared_ptr<const TokenTable> make_token_table(const Tensor& weights) override {
    return cpu::make_token_table(context_, weights);
  }
  std::unique_ptr<Embedding> make_embedding(std::shared_ptr<const TokenTable> table,
                                            const Norm& norm) override {
    return cpu::make_embedding(context_, *table, norm);
  }
  std::unique_ptr<Head> make_head(std::shared_ptr<const TokenTable> table) override {
    return cpu::make_head(context_, *table);
  }
  std::unique_ptr<Attention> make_attention(const AttentionSpec& spec) override {
    return cpu::make_attention(context_, spec);
  }
  std::unique_ptr<GatedDelta> make_gated_delta(const GatedDeltaSpec& spec) override {
    return cpu::make_gated_delta(context_, spec);
  }
  std::unique_ptr<Experts> make_experts(const ExpertsSpec& spec) override {
    return cpu::make_experts(context_, spec);
  }
  std::unique_ptr<HyperConnection> make_hyper_connection(const HyperConnectionSpec& spec) override {
    return cpu::make_hyper_connection(context_, spec);
  }
  std::unique_ptr<NgramLookup> make_ngram_lookup(const NgramLookupSpec& spec) override {
    return cpu::make_ngram_lookup(context_, spec);
  }
  std::unique_ptr<NgramInjection> make_ngram_injection(const NgramInjectionSpec& spec) override {
    return cpu::make_ngram_injection(context_, spec);
  }
  std::unique_ptr<Sampler> make_sampler(const SamplerShape& shape) override {
    return cpu::make_sampler(context_, shape);
  }
  std::unique_ptr<Tap> make_tap() override { return cpu::make_tap(context_); }
  std::unique_ptr<Gather> make_gather(const Norm& norm) override {
    return cpu::make_gather(context_, norm);
  }
  std::unique_ptr<BlockAttention> make_block_attention(const BlockAttentionSpec& spec) override {
    return cpu::make_block_attention(context_, spec);
  }
  std::unique_ptr<BlockConvolution> make_block_convolution(
      const BlockConvolutionSpec& spec) override {
    return cpu::make_block_convolution(context_, spec);
  }
  std::unique_ptr<Selector> make_selector(const Sampler& sampler,
                                          const SelectorSpec& spec) override {
    return cpu::make_selector(context_, sampler, spec);
  }
  std::unique_ptr<DraftSteps> make_draft_steps(const Sampler& sampler,
                                               const Selector& selector) override {
    return cpu::make_draft_steps(context_, sampler, selector);
  }
  std::unique_ptr<Store> make_store(size_t bytes) override {
    return std::make_unique<HostStore>(bytes);
  }
  std::unique_ptr<Clock> make_clock() override { return cpu::make_clock(context_); }
  std::unique_ptr<Profiler> make_profiler() override { return cpu::make_profiler(context_); }
  std::unique_ptr<Program> make_program(Program::Pass pass) override {
    return std::make_unique<HostProgram>(std::move(pass));
  }
  int launches() const override { return 0; }

 private:
  Context context_;
};

std::string processor_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

class HostDevice final : public Device {
 public:
  explicit HostDevice(const DeviceOptions& options)
      : threads_(options.threads > 0 ? options.threads : ThreadPool::usable_cores()) {
    std::vector<std::string_view> names;
    for (const Route& route : tuned_routes()) {
      const std::string_view name = names.emplace_back(route.kernels->route);
      const bool usable = route.supported && !turned_off(options, name);
      routes_.push_back({std::string(name), std::string(route.summary), usable});
      if (usable && kernels_ == &portable_kernels()) kernels_ = route.kernels;
    }
    check_route_names(options, names);
  }

  std::string name() const override {
    return fmt::format("{}, {} thread{}", processor_name(), threads_, threads_ == 1 ? "" : "s");
  }
  std::vector<RouteInfo> routes() const override { return routes_; }
  int preferred_rows() const override { return 4 * kBand; }

  size_t free_memory() const override { return available_memory(); }
  size_t used_memory() const override { return resident_memory(); }
  size_t weight_bytes(const TensorInfo& matrix) const override {
    return HugeArena::cost(Matrix::packed_bytes(matrix));
  }
  // Norms and padding; and a stack and the sampler's scratch, for each thread.
  size_t overhead_bytes(const Capacity& /*capacity*/) const override {
    return (32 + 4 * threads_) * kMebibyte;
  }

  double measure_bandwidth() override {
    using Clock = std::chrono::steady_clock;
    constexpr size_t kPiece = kMebibyte / sizeof(float);
    const size_t pieces = std::clamp<size_t>(available_memory() / 2 / kMebibyte, 1, 1024);
    const auto buffer = HugeArena().allocate<float>(pieces * kPiece);
    float* values = buffer.get();
    ThreadPool pool(threads_);
    // Pages that were never written all map to the same page of zeros.
    pool.for_each(pieces, [&](int64_t i, int) { std::fill_n(values + i * kPiece, kPiece, 1.0F); });
    std::chrono::duration<double> best = std::chrono::hours(1);
    for (const auto end = Clock::now() + std::chrono::milliseconds(600); Clock::now() < end;) {
      const auto start = Clock::now();
      pool.for_each(pieces, [&](int64_t i, int) { kernels_->sum({values + i * kPiece, kPiece}); });
      best = std::min<std::chrono::duration<double>>(best, Clock::now() - start);
    }
    return static_cast<double>(pieces * kMebibyte) / best.count();
  }

  std::unique_ptr<Backend> open(const Capacity& capacity) override {
    return std::make_unique<HostBackend>(*kernels_, capacity, threads_);
  }

 private:
  int threads_;
  std::vector<RouteInfo> routes_;
  const Kernels* kernels_ = &portable_kernels();
};

}  // namespace

std::unique_ptr<Device> open_device(const DeviceOptions& options) {
  return std::make_unique<HostDevice>(options);
}

}  // namespace lockstep::cpu
