// Attention with an indexer, for any shape on any card.
#include <algorithm>

#include "backends/cuda/overlap.cuh"
#include "backends/cuda/sparse/layer.cuh"

namespace lockstep::cuda::attention {
namespace {

// Blocks: rows, parts. Threads: an index head's size.
__global__ void index_portably(IndexView index) {
  allow_next_kernel();
  await_previous_kernel();
  if (int(blockIdx.x) < index.step.counts->rows) prepare_index(index, blockIdx.x, blockIdx.y);
}

// Blocks: rows, shares of a row. A thread scores one block of positions at a time.
__global__ void __launch_bounds__(kPortableThreads) score_portably(IndexView index, Scores scores) {
  allow_next_kernel();
  await_previous_kernel();
  const int row = scores.first_row + blockIdx.x;
  if (row >= index.step.counts->rows) return;
  const Sight sight = index.sight(row);
  if (!sight.drops()) return;
  const DeviceLane lane = index.step.lanes[index.step.rows[row].lane];
  const RowSet path = logged_path(lane, row - lane.first_row);
  for (int block = blockIdx.y * kPortableThreads + threadIdx.x; block < sight.complete;
       block += gridDim.y * kPortableThreads) {
    const half* key = index.pooled(place_on(index, lane, path, (block + 1) * kIndexBlock - 1, 0));
    float score = 0;
    for (int head = 0; head < index.shape.query_heads; ++head) {
      float dot = 0;
      for (int i = 0; i < index.shape.head_size; ++i) {
        dot += __half2float(index.turned_query(row, head, i)) * __half2float(key[i]);
      }
      if (dot > 0) score += dot;
    }
    scores.row(row)[block] = score;
  }
}

// Blocks: rows, query heads.
__global__ void __launch_bounds__(kPortableThreads)
    attend_picks_portably(LayerView layer, IndexView index, OperandView out) {
  allow_next_kernel();
  await_previous_kernel();
  const int row = blockIdx.x;
  if (row >= layer.step.counts->rows) return;
  const Sight sight = index.sight(row);
  const int* picks = index.picks_of(row);
  attend_head(layer, out, row, blockIdx.y, sight.keys,
              [&](int key) { return sight.position_of(key, picks); });
}

class PortableSparse final : public SparseLayer {
 public:
  using SparseLayer::SparseLayer;

  std::string_view route() const override { return kPortableRoute; }

 private:
  void prepare(const LayerView& layer, const IndexView& index, int parts) override {
    store_rows_portably(context(), layer);
    context().launch(index_portably, {dim3(rows(), parts), dim3(index.shape.head_size)}, index);
  }

  void score(const IndexView& index, const Scores& scores) override {
    const int rows = scores.end_row - scores.first_row;
    const int shares = std::min(divide_up(4 * context().card().multiprocessors, rows),
                                divide_up(scores.stride, kPortableThreads));
    context().launch(score_portably, {dim3(rows, shares), dim3(kPortableThreads)}, index, scores);
  }

  void attend(const LayerView& layer, const IndexView& index, const OperandView& out) override {
    context().launch(attend_picks_portably,
                     {dim3(rows(), layer.shape.query_heads), dim3(kPortableThreads)}, layer, index,
                     out);
  }
};

}  // namespace

std::unique_ptr<Attention> make_portable_sparse(Context& context, const AttentionSpec& spec) {
  return std::make_unique<PortableSparse>(context, spec);
}

}  // namespace lockstep::cuda::attention
