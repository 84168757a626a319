#include "backends/cuda/device.h"

#include <algorithm>

#include "backends/cuda/attention/attention.h"
#include "backends/cuda/card.h"
#include "backends/cuda/installation.h"
#include "backends/cuda/ops.h"
#include "backends/cuda/program.h"
#include "backends/cuda/projection/matrix.h"
#include "backends/cuda/store.h"
#include "base/error.h"
#include "ops/experts.h"
#include "ops/hyper_connection.h"
#include "ops/ngram.h"
#include "ops/profiler.h"
#include "sidecar/sessions.h"

namespace lockstep::cuda {
namespace {

void refuse_rotated(std::string_view what, DType type) {
  if (traits(type).rotated) fail("{} cannot have the rotated type {}", what, traits(type).name);
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(const Card& card, const Routes& routes, const Capacity& capacity)
      : context_(card, routes, capacity) {}

  std::unique_ptr<Rows> make_rows(int rows, int width) override {
    return cuda::make_rows(rows, width);
  }
  std::unique_ptr<Operand> make_operand(int width) override {
    return cuda::make_operand(context_, width);
  }
  std::unique_ptr<Projection> make_projection(std::span<const Tensor> parts,
                                              std::span<const float> bias) override {
    return cuda::make_projection(context_, parts, bias);
  }
  std::unique_ptr<GatedProjection> make_gated_projection(const Tensor& gate,
                                                         const Tensor& up) override {
    return cuda::make_gated_projection(context_, gate, up);
  }
  std::unique_ptr<ResidualProjection> make_residual_projection(const Tensor& weights,
                                                               const Norm& norm) override {
    return cuda::make_residual_projection(context_, weights, norm);
  }
  std::shared_ptr<const TokenTable> make_token_table(const Tensor& weights) override {
    return cuda::make_token_table(context_, weights);
  }
  std::unique_ptr<Embedding> make_embedding(std::shared_ptr<const TokenTable> table,
                                            const Norm& norm) override {
    refuse_rotated("an embedding table", type_of(*table));
    return cuda::make_embedding(context_, std::move(table), norm);
  }
  std::unique_ptr<Head> make_head(std::shared_ptr<const TokenTable> table) override {
    return cuda::make_head(context_, std::move(table));
  }
  std::unique_ptr<Attention> make_attention(const AttentionSpec& spec) override {
    if (spec.shape.indexer.heads > 0) return cuda::make_sparse_attention(context_, spec);
    return cuda::make_attention(context_, spec);
  }
  std::unique_ptr<GatedDelta> make_gated_delta(const GatedDeltaSpec& spec) override {
    return cuda::make_gated_delta(context_, spec);
  }
  std::unique_ptr<Experts> make_experts(const ExpertsSpec& spec) override {
    return cuda::make_experts(context_, spec);
  }
  std::unique_ptr<HyperConnection> make_hyper_connection(const HyperConnectionSpec& spec) override {
    return cuda::make_hyper_connection(context_, spec);
  }
  std::unique_ptr<NgramLookup> make_ngram_lookup(const NgramLookupSpec& spec) override {
    return cuda::make_ngram_lookup(context_, spec);
  }
  std::unique_ptr<NgramInjection> make_ngram_injection(const NgramInjectionSpec& spec) override {
    return cuda::make_ngram_injection(context_, spec);
  }
  std::unique_ptr<Sampler> make_sampler(const SamplerShape& shape) override {
    return cuda::make_sampler(context_, shape);
  }
  std::unique_ptr<Tap> make_tap() override { return cuda::make_tap(context_); }
  std::unique_ptr<Gather> make_gather(const Norm& norm) override {
    return cuda::make_gather(context_, norm);
  }
  std::unique_ptr<BlockAttention> make_block_attention(const BlockAttentionSpec& spec) override {
    return cuda::make_block_attention(context_, spec);
  }
  std::unique_ptr<BlockConvolution> make_block_convolution(
      const BlockConvolutionSpec& spec) override {
    return cuda::make_block_convolution(context_, spec);
  }
  std::unique_ptr<Selector> make_selector(const Sampler& sampler,
                                          const SelectorSpec& spec) override {
    if (spec.codebooks) {
      refuse_rotated("a codebook", spec.codebooks->predecessors.type);
      refuse_rotated("a codebook", spec.codebooks->successors.type);
    }
    return cuda::make_selector(context_, sampler, spec);
  }
  std::unique_ptr<DraftSteps> make_draft_steps(const Sampler& sampler,
                                               const Selector& selector) override {
    return cuda::make_draft_steps(context_, sampler, selector);
  }
  std::unique_ptr<Store> make_store(size_t bytes) override { return cuda::make_store(bytes); }
  std::unique_ptr<Clock> make_clock() override { return cuda::make_clock(context_); }
  std::unique_ptr<Profiler> make_profiler() override { return cuda::make_profiler(context_); }
  std::unique_ptr<Program> make_program(Program::Pass pass) override {
    return cuda::make_program(context_, std::move(pass));
  }

  int launches() const override { return context_.launches(); }

 private:
  Context context_;
};

struct MemoryUse {
  size_t free = 0;
  size_t total = 0;

  MemoryUse() { check(cudaMemGetInfo(&free, &total), "query the GPU's memory"); }
};

cudaDeviceProp properties() {
  cudaDeviceProp found;
  check(cudaGetDeviceProperties(&found, 0), "query the GPU");
  return found;
}

int driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(const DeviceOptions& options)
      : card_(limited(probe_card(), options)), routes_(card_, options) {}

  std::string name() const override { return properties().name; }
  std::vector<RouteInfo> routes() const override { return routes_.list(); }
  int preferred_rows() const override { return routes_.admits(Route::kPrefillGemm) ? 4096 : 512; }

  size_t free_memory() const override { return MemoryUse().free; }
  // The runtime counts only for the whole card, so other processes on it are included.
  size_t used_memory() const override {
    const MemoryUse use;
    return use.total - use.free;
  }
  size_t weight_bytes(const TensorInfo& matrix) const override {
    return matrix_bytes(routes_, matrix);
  }
  // Kernels' code, graphs, staging while loading, partial sums, and the rounding of allocations
  // take a fixed allowance.
  size_t overhead_bytes(const Capacity& capacity) const override {
    const DeviceOptions& options = routes_.options();
    const size_t converted_weights = options.prefill_activations == 8 ? size_t{192} << 20 : 0;
    // The chunked Gated DeltaNet takes at most this much with up to 16 + 48 heads.
    const size_t chunks =
        std::min(72, capacity.rows / kPageTokens + capacity.slots) * (size_t{2} << 20);
    return (size_t{384} << 20) + converted_weights + chunks + attention_scratch_bytes(capacity) +
           sidecar::device_bytes(options.attention_sidecar, capacity);
  }

  double measure_bandwidth() override { return measure_read_bandwidth(card_); }

  std::unique_ptr<Backend> open(const Capacity& capacity) override {
    return std::make_unique<CudaBackend>(card_, routes_, capacity);
  }

 private:
  Card card_;
  Routes routes_;
};

}  // namespace

std::optional<std::string> why_unavailable() {
  if (driver_version() == 0) return "no NVIDIA driver was found";
  try {
    probe_card();
    return std::nullopt;
  } catch (const Error& error) {
    return error.what();
  }
}

Installation survey() {
  Installation found{.toolkit = CUDART_VERSION,
                     .architectures = LOCKSTEP_ARCHITECTURES,
                     .driver = driver_version(),
                     .obstacle = why_unavailable()};
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) return found;
  const cudaDeviceProp gpu = properties();
  found.gpu = {gpu.name, 10 * gpu.major + gpu.minor, gpu.totalGlobalMem,
               found.obstacle ? Card{} : probe_card()};
  return found;
}

std::unique_ptr<Device> open_device(const DeviceOptions& options) {
  if (const auto reason = why_unavailable()) fail("cannot use CUDA: {}", *reason);
  return std::make_unique<CudaDevice>(options);
}

}  // namespace lockstep::cuda
