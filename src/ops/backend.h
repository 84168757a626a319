// The seam between models and hardware. A Device says what it has and what things cost; a Backend,
// opened on it for a capacity, makes activations and ops.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "formats/tensor.h"
#include "ops/attention.h"
#include "ops/block_attention.h"
#include "ops/block_convolution.h"
#include "ops/clock.h"
#include "ops/draft_steps.h"
#include "ops/features.h"
#include "ops/gated_delta.h"
#include "ops/projection.h"
#include "ops/routes.h"
#include "ops/sampler.h"
#include "ops/selector.h"
#include "ops/store.h"

namespace lockstep {

// Of ops/{experts,hyper_connection,ngram,profiler}.h, which few of this file's users need.
class Experts;
class HyperConnection;
class NgramInjection;
class NgramLookup;
class Profiler;
struct ExpertsSpec;
struct HyperConnectionSpec;
struct NgramInjectionSpec;
struct NgramLookupSpec;

// A sequence of ops. A back end may record it once and replay it, so for steps of a like size and
// equal lookahead the pass must call the same ops on the same activations, and do nothing else.
class Program {
 public:
  using Pass = std::function<void(const Step&)>;

  virtual ~Program() = default;

  // Returns when the step is done.
  virtual void run(const Step& step) = 0;
};

// It must outlive what it makes. Unless noted, nothing that it makes refers to the arguments.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::unique_ptr<Rows> make_rows(int rows, int width) = 0;
  virtual std::unique_ptr<Operand> make_operand(int width) = 0;

  // The parts have equal columns. `bias` is empty, or has a value for each row of every part.
  virtual std::unique_ptr<Projection> make_projection(std::span<const Tensor> parts,
                                                      std::span<const float> bias) = 0;
  virtual std::unique_ptr<GatedProjection> make_gated_projection(const Tensor& gate,
                                                                 const Tensor& up) = 0;
  virtual std::unique_ptr<ResidualProjection> make_residual_projection(const Tensor& weights,
                                                                       const Norm& norm) = 0;
  virtual std::shared_ptr<const TokenTable> make_token_table(const Tensor& weights) = 0;
  virtual std::unique_ptr<Embedding> make_embedding(std::shared_ptr<const TokenTable> table,
                                                    const Norm& norm) = 0;
  virtual std::unique_ptr<Head> make_head(std::shared_ptr<const TokenTable> table) = 0;
  virtual std::unique_ptr<Attention> make_attention(const AttentionSpec& spec) = 0;
  virtual std::unique_ptr<GatedDelta> make_gated_delta(const GatedDeltaSpec& spec) = 0;
  virtual std::unique_ptr<Experts> make_experts(const ExpertsSpec& spec) = 0;
  virtual std::unique_ptr<HyperConnection> make_hyper_connection(
      const HyperConnectionSpec& spec) = 0;
  virtual std::unique_ptr<NgramLookup> make_ngram_lookup(const NgramLookupSpec& spec) = 0;
  virtual std::unique_ptr<NgramInjection> make_ngram_injection(const NgramInjectionSpec& spec) = 0;
  virtual std::unique_ptr<Sampler> make_sampler(const SamplerShape& shape) = 0;

  // For drafters. The sampler and the selector must outlive what is made from them.
  virtual std::unique_ptr<Tap> make_tap() = 0;
  virtual std::unique_ptr<Gather> make_gather(const Norm& norm) = 0;
  virtual std::unique_ptr<BlockAttention> make_block_attention(const BlockAttentionSpec& spec) = 0;
  virtual std::unique_ptr<BlockConvolution> make_block_convolution(
      const BlockConvolutionSpec& spec) = 0;
  virtual std::unique_ptr<Selector> make_selector(const Sampler& sampler,
                                                  const SelectorSpec& spec) = 0;
  virtual std::unique_ptr<DraftSteps> make_draft_steps(const Sampler& sampler,
                                                       const Selector& selector) = 0;

  virtual std::unique_ptr<Store> make_store(size_t bytes) = 0;
  virtual std::unique_ptr<Clock> make_clock() = 0;
  virtual std::unique_ptr<Profiler> make_profiler() = 0;
  virtual std::unique_ptr<Program> make_program(Program::Pass pass) = 0;

  // Kernels that the last step launched; zero where there is no such thing.
  virtual int launches() const = 0;
};

class Device {
 public:
  virtual ~Device() = default;

  virtual std::string name() const = 0;
  virtual std::vector<RouteInfo> routes() const = 0;

  // The rows of a step, a multiple of kPageTokens, past which prompts are read no faster.
  virtual int preferred_rows() const = 0;

  virtual size_t free_memory() const = 0;
  // What this process holds on the device, as the system counts it.
  virtual size_t used_memory() const = 0;
  // An upper bound on what a weight matrix takes once it is loaded.
  virtual size_t weight_bytes(const TensorInfo& matrix) const = 0;
  // An upper bound on what a Backend needs beside weights, KV pages, GDN slots, and 8 bytes for
  // each value of its activations and for each logit of each slot.
  virtual size_t overhead_bytes(const Capacity& capacity) const = 0;

  // Measures the bytes that it reads from memory in a second. Takes about a second.
  virtual double measure_bandwidth() = 0;

  // The device must outlive the result.
  virtual std::unique_ptr<Backend> open(const Capacity& capacity) = 0;
};

}  // namespace lockstep
