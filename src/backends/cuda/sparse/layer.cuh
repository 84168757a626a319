// The base of both routes of attention with an indexer.
#pragma once

#include <map>

#include "backends/cuda/sparse/index.cuh"

namespace lockstep::cuda::attention {

// The most that the scores of a batch of rows take, and the most that its partial sums take.
inline constexpr size_t kBatchBytes = size_t{64} << 20;

template <class T>
struct SparseScratch {
  std::map<size_t, DeviceArray<T>> by_size;
};

// Whoever asks for as many of a type gets the same array, so their uses must not overlap.
template <class T>
T* sparse_scratch(Context& context, size_t size) {
  return context.shared<SparseScratch<T>>().by_size.try_emplace(size, size).first->second.data();
}

// The base class holds the keys and values. A saved page has the indexer's part after them.
class SparseLayer : public Layer {
 public:
  SparseLayer(Context& context, const AttentionSpec& spec);

  void run(const Step& step, const Rows& in, Operand& out) final;
  void store(const Step& step, const Rows& in) final;
  void save_page(int32_t page, std::span<std::byte> to) const final;
  void restore_page(int32_t page, std::span<const std::byte> from) final;

 protected:
  Context& context() const { return context_; }
  // An upper bound on the step's.
  int rows() const;

 private:
  // Fills the pages, and does the first `parts` of prepare_index() for each row.
  virtual void prepare(const LayerView& layer, const IndexView& index, int parts) = 0;
  virtual void score(const IndexView& index, const Scores& scores) = 0;
  virtual void attend(const LayerView& layer, const IndexView& index, const OperandView& out) = 0;

  IndexView index_view(const LayerView& layer) const;

  Context& context_;
  IndexerShape indexer_;
  float query_epsilon_;
  float key_epsilon_;
  DeviceArray<float> query_gain_;
  DeviceArray<float> key_gain_;
  DeviceArray<std::byte> pages_;
  DeviceArray<std::byte> logs_;
  size_t most_scores_;
  float* scores_;
  half* queries_;
  int* picks_;
};

// Launches the kernel that turns scores into picks.
void select_blocks(Context& context, const IndexView& index, const Scores& scores);

std::unique_ptr<Attention> make_portable_sparse(Context& context, const AttentionSpec& spec);
std::unique_ptr<Attention> make_tuned_sparse(Context& context, const AttentionSpec& spec);

}  // namespace lockstep::cuda::attention
