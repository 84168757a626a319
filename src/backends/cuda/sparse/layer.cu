#include <algorithm>

#include "backends/cuda/ops.h"
#include "backends/cuda/sparse/layer.cuh"

namespace lockstep::cuda {
namespace attention {
namespace {

AttentionSpec without_indexer(AttentionSpec spec) {
  spec.shape.indexer = {};
  return spec;
}

// Of the scores of a row that lies before position `end`.
int stride_before(int end) { return divide_up(end, kPageTokens) * kPageBlocks; }

size_t most_scores(const Capacity& capacity) {
  const size_t stride = stride_before(capacity.context + kMaxDrafts);
  return std::clamp(kBatchBytes / sizeof(float), stride, stride * capacity.rows);
}

}  // namespace

SparseLayer::SparseLayer(Context& context, const AttentionSpec& spec)
    : Layer(without_indexer(spec), context.capacity()),
      context_(context),
      indexer_(spec.shape.indexer),
      query_epsilon_(spec.index_query_norm.epsilon),
      key_epsilon_(spec.index_key_norm.epsilon),
      query_gain_(spec.index_query_norm.gain),
      key_gain_(spec.index_key_norm.gain),
      pages_(indexer_.page_bytes() * context.capacity().pages),
      logs_(spec.shape.log_bytes(context.capacity().drafts) > 0
                ? indexer_.page_bytes() * context.capacity().slots
                : 0),
      most_scores_(most_scores(context.capacity())),
      scores_(sparse_scratch<float>(context, most_scores_)) {
  const size_t rows = round_up(context.capacity().rows, kIndexTileRows);
  queries_ = sparse_scratch<half>(context, rows * indexer_.heads * indexer_.head_size);
  picks_ = sparse_scratch<int>(context, rows * indexer_.blocks);
}

void SparseLayer::run(const Step& step, const Rows& in, Operand& out) {
  const LayerView layer = layer_view(context_, in);
  const IndexView index = index_view(layer);
  prepare(layer, index, 1 + indexer_.heads);

  // A step with prompts is never replayed, so its launches may depend on its positions.
  int end = context_.capacity().context + kMaxDrafts;
  if (context_.bounds().prompts) {
    end = 0;
    for (const Lane& lane : step.lanes) end = std::max(end, lane.position + lane.rows);
  }
  if (Sight(indexer_, end - 1).drops()) {
    const int stride = stride_before(end);
    const int batch = int(most_scores_ / stride);
    for (int first = 0; first < rows(); first += batch) {
      const Scores scores{scores_, stride, first, std::min(first + batch, rows())};
      score(index, scores);
      select_blocks(context_, index, scores);
    }
  }
  attend(layer, index, view_to_fill(out));
}

void SparseLayer::store(const Step& /*step*/, const Rows& in) {
  const LayerView layer = layer_view(context_, in);
  prepare(layer, index_view(layer), 1);
}

void SparseLayer::save_page(int32_t page, std::span<std::byte> to) const {
  const size_t bytes = indexer_.page_bytes();
  Layer::save_page(page, to.first(to.size() - bytes));
  cuda::copy(to.last(bytes).data(), pages_.data() + page * bytes, bytes);
}

void SparseLayer::restore_page(int32_t page, std::span<const std::byte> from) {
  const size_t bytes = indexer_.page_bytes();
  Layer::restore_page(page, from.first(from.size() - bytes));
  cuda::copy(pages_.data() + page * bytes, from.last(bytes).data(), bytes);
}

int SparseLayer::rows() const {
  const Prompts prompts = context_.prompts();
  if (prompts.rows > 0) return prompts.first_row + prompts.rows;
  return std::min(context_.bounds().rows, context_.capacity().rows);
}

IndexView SparseLayer::index_view(const LayerView& layer) const {
  const auto transform = [&](const DeviceArray<float>& gain, float epsilon) {
    const Transform& like = layer.key_transform;
    return Transform{gain.data(), epsilon, like.frequencies, like.pairs, like.rotation_gain};
  };
  return {{{.query_heads = indexer_.heads,
            .kv_heads = 1,
            .head_size = indexer_.head_size,
            .indexer = indexer_},
           transform(query_gain_, query_epsilon_),
           transform(key_gain_, key_epsilon_),
           layer.step,
           {layer.in.data + layer.shape.input_width(), layer.in.width},
           pages_.data(),
           logs_.data(),
           int(indexer_.page_bytes())},
          queries_,
          picks_};
}

}  // namespace attention

std::unique_ptr<Attention> make_sparse_attention(Context& context, const AttentionSpec& spec) {
  check_attention(spec);
  return context.routes().admits(Route::kSparseAttention, spec.shape)
             ? attention::make_tuned_sparse(context, spec)
             : attention::make_portable_sparse(context, spec);
}

}  // namespace lockstep::cuda
