// A back end and a device that pass everything on, for others to override a part of.
#pragma once

#include <memory>
#include <utility>

#include "ops/backend.h"
#include "ops/experts.h"
#include "ops/hyper_connection.h"
#include "ops/ngram.h"
#include "ops/profiler.h"

namespace lockstep {

class WrappedBackend : public Backend {
 public:
  explicit WrappedBackend(std::unique_ptr<Backend> inner) : inner_(std::move(inner)) {}

  std::unique_ptr<Rows> make_rows(int rows, int width) override {
    return inner_->make_rows(rows, width);
  }
  std::unique_ptr<Operand> make_operand(int width) override { return inner_->make_operand(width); }
  std::unique_ptr<Projection> make_projection(std::span<const Tensor> parts,
                                              std::span<const float> bias) override {
    return inner_->make_projection(parts, bias);
  }
  std::unique_ptr<GatedProjection> make_gated_projection(const Tensor& gate,
                                                         const Tensor& up) override {
    return inner_->make_gated_projection(gate, up);
  }
  std::unique_ptr<ResidualProjection> make_residual_projection(const Tensor& weights,
                                                               const Norm& norm) override {
    return inner_->make_residual_projection(weights, norm);
  }
  std::shared_ptr<const TokenTable> make_token_table(const Tensor& weights) override {
    return inner_->make_token_table(weights);
  }
  std::unique_ptr<Embedding> make_embedding(std::shared_ptr<const TokenTable> table,
                                            const Norm& norm) override {
    return inner_->make_embedding(std::move(table), norm);
  }
  std::unique_ptr<Head> make_head(std::shared_ptr<const TokenTable> table) override {
    return inner_->make_head(std::move(table));
  }
  std::unique_ptr<Attention> make_attention(const AttentionSpec& spec) override {
    return inner_->make_attention(spec);
  }
  std::unique_ptr<GatedDelta> make_gated_delta(const GatedDeltaSpec& spec) override {
    return inner_->make_gated_delta(spec);
  }
  std::unique_ptr<Experts> make_experts(const ExpertsSpec& spec) override {
    return inner_->make_experts(spec);
  }
  std::unique_ptr<HyperConnection> make_hyper_connection(const HyperConnectionSpec& spec) override {
    return inner_->make_hyper_connection(spec);
  }
  std::unique_ptr<NgramLookup> make_ngram_lookup(const NgramLookupSpec& spec) override {
    return inner_->make_ngram_lookup(spec);
  }
  std::unique_ptr<NgramInjection> make_ngram_injection(const NgramInjectionSpec& spec) override {
    return inner_->make_ngram_injection(spec);
  }
  std::unique_ptr<Sampler> make_sampler(const SamplerShape& shape) override {
    return inner_->make_sampler(shape);
  }
  std::unique_ptr<Tap> make_tap() override { return inner_->make_tap(); }
  std::unique_ptr<Gather> make_gather(const Norm& norm) override {
    return inner_->make_gather(norm);
  }
  std::unique_ptr<BlockAttention> make_block_attention(const BlockAttentionSpec& spec) override {
    return inner_->make_block_attention(spec);
  }
  std::unique_ptr<BlockConvolution> make_block_convolution(
      const BlockConvolutionSpec& spec) override {
    return inner_->make_block_convolution(spec);
  }
  std::unique_ptr<Selector> make_selector(const Sampler& sampler,
                                          const SelectorSpec& spec) override {
    return inner_->make_selector(sampler, spec);
  }
  std::unique_ptr<DraftSteps> make_draft_steps(const Sampler& sampler,
                                               const Selector& selector) override {
    return inner_->make_draft_steps(sampler, selector);
  }
  std::unique_ptr<Store> make_store(size_t bytes) override { return inner_->make_store(bytes); }
  std::unique_ptr<Clock> make_clock() override { return inner_->make_clock(); }
  std::unique_ptr<Profiler> make_profiler() override { return inner_->make_profiler(); }
  std::unique_ptr<Program> make_program(Program::Pass pass) override {
    return inner_->make_program(std::move(pass));
  }
  int launches() const override { return inner_->launches(); }

 private:
  std::unique_ptr<Backend> inner_;
};

class WrappedDevice : public Device {
 public:
  explicit WrappedDevice(Device& inner) : inner_(inner) {}

  size_t free_memory() const override { return inner_.free_memory(); }
  std::string name() const override { return inner_.name(); }
  std::vector<RouteInfo> routes() const override { return inner_.routes(); }
  int preferred_rows() const override { return inner_.preferred_rows(); }
  size_t used_memory() const override { return inner_.used_memory(); }
  size_t weight_bytes(const TensorInfo& of) const override { return inner_.weight_bytes(of); }
  size_t overhead_bytes(const Capacity& of) const override { return inner_.overhead_bytes(of); }
  double measure_bandwidth() override { return inner_.measure_bandwidth(); }
  std::unique_ptr<Backend> open(const Capacity& capacity) override { return inner_.open(capacity); }

 private:
  Device& inner_;
};

}  // namespace lockstep
