// The ops of this back end. Each picks its route as it is made; the context must outlive it.
#pragma once

#include <memory>

#include "backends/cuda/context.h"
#include "ops/backend.h"

namespace lockstep::cuda {

std::unique_ptr<Rows> make_rows(int rows, int width);
std::unique_ptr<Operand> make_operand(const Context& context, int width);

std::unique_ptr<Projection> make_projection(Context& context, std::span<const Tensor> parts,
                                            std::span<const float> bias);
std::unique_ptr<GatedProjection> make_gated_projection(Context& context, const Tensor& gate,
                                                       const Tensor& up);
std::unique_ptr<ResidualProjection> make_residual_projection(Context& context,
                                                             const Tensor& weights,
                                                             const Norm& norm);
std::shared_ptr<const TokenTable> make_token_table(Context& context, const Tensor& weights);
DType type_of(const TokenTable& table);
// The table is not rotated.
std::unique_ptr<Embedding> make_embedding(Context& context, std::shared_ptr<const TokenTable> table,
                                          const Norm& norm);
std::unique_ptr<Head> make_head(Context& context, std::shared_ptr<const TokenTable> table);
std::unique_ptr<Attention> make_attention(Context& context, const AttentionSpec& spec);
std::unique_ptr<Attention> make_sparse_attention(Context& context, const AttentionSpec& spec);
std::unique_ptr<GatedDelta> make_gated_delta(Context& context, const GatedDeltaSpec& spec);
std::unique_ptr<Experts> make_experts(Context& context, const ExpertsSpec& spec);
std::unique_ptr<HyperConnection> make_hyper_connection(Context& context,
                                                       const HyperConnectionSpec& spec);
std::unique_ptr<NgramLookup> make_ngram_lookup(Context& context, const NgramLookupSpec& spec);
std::unique_ptr<NgramInjection> make_ngram_injection(Context& context,
                                                     const NgramInjectionSpec& spec);
std::unique_ptr<Sampler> make_sampler(Context& context, const SamplerShape& shape);

std::unique_ptr<Tap> make_tap(Context& context);
std::unique_ptr<Gather> make_gather(Context& context, const Norm& norm);
std::unique_ptr<BlockAttention> make_block_attention(Context& context,
                                                     const BlockAttentionSpec& spec);
std::unique_ptr<BlockConvolution> make_block_convolution(Context& context,
                                                         const BlockConvolutionSpec& spec);
std::unique_ptr<Selector> make_selector(Context& context, const Sampler& sampler,
                                        const SelectorSpec& spec);
std::unique_ptr<DraftSteps> make_draft_steps(Context& context, const Sampler& sampler,
                                             const Selector& selector);
std::unique_ptr<Clock> make_clock(Context& context);
std::unique_ptr<Profiler> make_profiler(Context& context);

}  // namespace lockstep::cuda
