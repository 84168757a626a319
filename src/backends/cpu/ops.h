// What the ops of one Backend share, and how each is made.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <typeindex>
#include <utility>

#include "backends/cpu/kernels.h"
#include "backends/cpu/memory.h"
#include "base/thread_pool.h"
#include "ops/backend.h"

namespace lockstep::cpu {

struct Context {
  const Kernels& kernels;
  Capacity capacity;
  ThreadPool pool;
  HugeArena arena;
  // Scratch of ProductInputs, by its width and its place among an op's rotations. Its floats are
  // never touched, so it takes under 2 bytes for each value.
  std::map<std::pair<int, size_t>, HostOperand> rotated;
  std::map<std::type_index, std::shared_ptr<void>> scratch;

  // The one T of this context, for scratch memory that the layers take turns to use.
  template <class T>
  T& shared() {
    std::shared_ptr<void>& found = scratch[typeid(T)];
    if (!found) found = std::make_shared<T>();
    return *static_cast<T*>(found.get());
  }
};

template <class Interface>
class HostOp : public Interface {
 public:
  explicit HostOp(Context& context) : kernels_(context.kernels), pool_(context.pool) {}

  std::string_view route() const final { return kernels_.route; }

 protected:
  const Kernels& kernels() const { return kernels_; }
  ThreadPool& pool() const { return pool_; }

 private:
  const Kernels& kernels_;
  ThreadPool& pool_;
};

// As Kernels::normalize takes it.
inline Norm padded(Norm norm) {
  norm.gain.resize(round_up<size_t>(norm.gain.size(), kGroup));
  return norm;
}

// Calls task(strip, rows). A thread's tasks follow one another in memory and share their band.
template <class Task>
void for_each_strip(ThreadPool& pool, int strips, int rows, const Task& task) {
  pool.for_each(int64_t{strips} * divide_up(rows, kBand), [&](int64_t index, int) {
    const int first = static_cast<int>(index / strips) * kBand;
    task(static_cast<int>(index % strips), RowRange{first, std::min(kBand, rows - first)});
  });
}

inline const Lane& lane_of(const Step& step, int row) {
  return *(std::ranges::upper_bound(step.lanes, row, {}, &Lane::first_row) - 1);
}

inline void keep_copy(const Snapshot& snapshot, std::span<const std::byte> state) {
  std::ranges::copy(state, snapshot.place_of(state).begin());
}

std::unique_ptr<Projection> make_projection(Context& context, std::span<const Tensor> parts,
                                            std::span<const float> bias);
std::unique_ptr<GatedProjection> make_gated_projection(Context& context, const Tensor& gate,
                                                       const Tensor& up);
std::unique_ptr<ResidualProjection> make_residual_projection(Context& context,
                                                             const Tensor& weights,
                                                             const Norm& norm);
std::shared_ptr<const TokenTable> make_token_table(Context& context, const Tensor& weights);
std::unique_ptr<Embedding> make_embedding(Context& context, const TokenTable& table,
                                          const Norm& norm);
std::unique_ptr<Head> make_head(Context& context, const TokenTable& table);
std::unique_ptr<Attention> make_attention(Context& context, const AttentionSpec& spec);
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

}  // namespace lockstep::cpu
