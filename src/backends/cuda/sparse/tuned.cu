// Attention with an indexer, on tensor cores. A layer is these kernels:
//
//   prepare_sparse   the pages, and the indexer's queries
//   score_tiles      each row's scores (score.cuh)
//   select_rows      its picks (select.cu)
//   gather_keys      its softmax and sums (gatherer.cuh): a prompt's row at once, and a reply's in
//                    segments of a fixed count of the keys that it sees
//   merge_gathered   the fold of a reply's segments
#include <algorithm>

#include "backends/cuda/card.h"
#include "backends/cuda/sparse/gatherer.cuh"
#include "backends/cuda/sparse/layer.cuh"
#include "backends/cuda/sparse/score.cuh"

namespace lockstep::cuda::attention {
namespace {

constexpr int kThreads = kWarps * kWarpSize;
constexpr int kSegmentKeys = 128;

// What each head of some rows has summed. A prompt's rows have no such sums.
struct Segments {
  float* sums;         // [row][head][segment][index]
  Softmax* softmaxes;  // [row][head][segment]
  int count;           // of a row that sees the most
  int first_row;

  __device__ size_t first_of(const LayerView& layer, int row, int head) const {
    return (size_t(row - first_row) * layer.shape.query_heads + head) * count;
  }
};

__device__ void store_result(const LayerView& layer, const OperandView& out, int row, int head,
                             int index, float2 sums, float total) {
  float2 gates{1, 1};
  if (layer.shape.gated) {
    const float2 given = *reinterpret_cast<const float2*>(layer.gate(row, head) + index);
    gates = {sigmoid(given.x), sigmoid(given.y)};
  }
  out.store(row, head * layer.shape.head_size + index, __fdividef(sums.x, total) * gates.x,
            __fdividef(sums.y, total) * gates.y);
}

// Blocks: rows; the keys and values, then the parts of the indexer.
template <class Page>
__global__ void __launch_bounds__(kMaxHeadSize) prepare_sparse(LayerView layer, IndexView index) {
#if __CUDA_ARCH__ >= 800
  allow_next_kernel();
  await_previous_kernel();
  const int row = blockIdx.x;
  if (row >= layer.step.counts->rows) return;
  if (blockIdx.y > 0) return prepare_index(index, row, blockIdx.y - 1);
  const DeviceLane lane = layer.step.lanes[layer.step.rows[row].lane];
  const int own = row - lane.first_row;
  for (int job = warp_index(); job < 2 * layer.shape.kv_heads; job += blockDim.x / kWarpSize) {
    const int kv_head = job / 2;
    const bool values = job % 2 == 1;
    if (leaves_trunk(lane.accepted)) {
      layer.commit(lane, own, kv_head,
                   [&](const Place& from, const Place& to) { Page::copy(from, to, values); });
    }
    const CacheWriter<Page> writer(layer, row, layer.step.rows[row].position,
                                   layer.destination(lane, own, kv_head), kv_head, values);
    writer.store(writer.load());
  }
#endif
}

// Blocks: shares; where each of `tiles` begins, then the lanes that begin within a tile.
__global__ void __launch_bounds__(kThreads, 4)
    score_tiles(IndexView index, Scores scores, int tiles) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ uint4 shared[];
  allow_next_kernel();
  const DeviceStep& step = index.step;
  const int lane = blockIdx.y - tiles;
  if (lane >= step.counts->lanes) return await_previous_kernel();
  const int tile = scores.first_row / kIndexTileRows + blockIdx.y;
  const int first =
      lane < 0 ? max(scores.first_row, tile * kIndexTileRows) : step.lanes[lane].first_row;
  const bool taken = lane >= 0 && (first <= scores.first_row || first % kIndexTileRows == 0);
  if (taken || first >= min(scores.end_row, step.counts->rows)) return await_previous_kernel();
  Scorer(index, scores, first).run(blockIdx.x, gridDim.x, shared);
#endif
}

// Blocks: rows, teams, segments.
template <class Page>
__global__ void __launch_bounds__(kThreads, Page::kQ8 ? 3 : 2)
    gather_keys(LayerView layer, IndexView index, Segments segments, OperandView out) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ uint4 shared[];
  allow_next_kernel();
  const int row = segments.first_row + blockIdx.x;
  if (row >= layer.step.counts->rows) return await_previous_kernel();
  const bool whole = segments.sums == nullptr;
  const int keys = index.sight(row).keys;
  const int first = blockIdx.z * kSegmentKeys;
  if (first >= keys) return await_previous_kernel();
  Gatherer<Page> gatherer(layer, index, row, blockIdx.y,
                          *reinterpret_cast<typename Gatherer<Page>::Shared*>(shared));
  gatherer.run(first, whole ? keys : min(keys, first + kSegmentKeys));
  gatherer.finish([&](int head, const Softmax& softmax, int i, float2 sums) {
    if (whole) return store_result(layer, out, row, head, i, sums, softmax.total);
    const size_t slot = segments.first_of(layer, row, head) + blockIdx.z;
    *reinterpret_cast<float2*>(segments.sums + slot * Page::kSize + i) = sums;
    if (i == 0) segments.softmaxes[slot] = softmax;
  });
#endif
}

// Blocks: rows, query heads. A thread has two neighbouring values.
__global__ void __launch_bounds__(kMaxHeadSize / 2, 4)
    merge_gathered(LayerView layer, IndexView index, Segments segments, OperandView out) {
  constexpr int kBatch = 17;  // segments whose loads are in flight together: all of Flash-Next's
  allow_next_kernel();
  const int row = segments.first_row + blockIdx.x;
  if (row >= layer.step.counts->rows) return await_previous_kernel();
  const int count = divide_up(index.sight(row).keys, kSegmentKeys);
  const size_t slot = segments.first_of(layer, row, blockIdx.y);
  const auto* sums = reinterpret_cast<const float2*>(segments.sums) + threadIdx.x;
  await_previous_kernel();
  Softmax softmax;
  float2 sum{};
  for (int first = 0; first < count; first += kBatch) {
    // Folding an empty softmax changes nothing.
    Softmax softmaxes[kBatch];
    float2 parts[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= count) continue;
      softmaxes[i] = segments.softmaxes[slot + first + i];
      parts[i] = sums[(slot + first + i) * blockDim.x];
    }
    __syncwarp();  // or the compiler would wait for one load at a time
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float2 weights = softmax.fold(softmaxes[i]);
      sum = {blend(sum.x, parts[i].x, weights), blend(sum.y, parts[i].y, weights)};
    }
  }
  store_result(layer, out, row, blockIdx.y, 2 * threadIdx.x, sum, softmax.total);
}

template <class Page>
class TunedSparse final : public SparseLayer {
 public:
  TunedSparse(Context& context, const AttentionSpec& spec) : SparseLayer(context, spec) {
    const Capacity& capacity = context.capacity();
    const int count = divide_up((spec.shape.indexer.blocks + 1) * kIndexBlock - 1, kSegmentKeys);
    const size_t row_slots = size_t(count) * spec.shape.query_heads;
    batch_ = std::clamp(int(kBatchBytes / (row_slots * Page::kSize * sizeof(float))), 1,
                        StepBounds::of_rows(capacity.slots * (capacity.drafts + 1)));
    segments_ = {sparse_scratch<float>(context, batch_ * row_slots * Page::kSize),
                 sparse_scratch<Softmax>(context, batch_ * row_slots), count};
  }

  std::string_view route() const override { return Routes::name(Route::kSparseAttention); }

 private:
  void prepare(const LayerView& layer, const IndexView& index, int parts) override {
    context().launch(prepare_sparse<Page>,
                     {dim3(rows(), 1 + parts), dim3(std::max(kThreads, index.shape.head_size))},
                     layer, index);
  }

  void score(const IndexView& index, const Scores& scores) override {
    constexpr int kColumnBytes = kIndexTileRows * sizeof(half);
    static_assert(kColumnBytes * IndexerShape::kMaxHeads * kMaxHeadSize <= kAmpereSharedBytes);
    const int tiles = divide_up(scores.end_row, kIndexTileRows) - scores.first_row / kIndexTileRows;
    const int starts = tiles + context().bounds().lanes;
    const int shares = std::min(divide_up(4 * context().card().multiprocessors, starts - 1),
                                divide_up(scores.stride, kWarps * kPageBlocks));
    context().launch(
        score_tiles,
        {dim3(shares, starts), dim3(kThreads), kColumnBytes * index.shape.output_width()}, index,
        scores, tiles);
  }

  void attend(const LayerView& layer, const IndexView& index, const OperandView& out) override {
    const AttentionShape& shape = layer.shape;
    const auto gather = [&](int rows, const Segments& segments) {
      constexpr int kSharedBytes = sizeof(typename Gatherer<Page>::Shared);
      static_assert(kSharedBytes <= kAmpereSharedBytes);
      const int teams = shape.kv_heads * divide_up(shape.query_heads / shape.kv_heads, kTeamHeads);
      context().launch(gather_keys<Page>,
                       {dim3(rows, teams, segments.count), dim3(kThreads), kSharedBytes}, layer,
                       index, segments, out);
    };
    const Prompts prompts = context().prompts();
    const int replies = rows() - prompts.rows;
    for (Segments segments = segments_; segments.first_row < replies;
         segments.first_row += batch_) {
      const int rows = std::min(batch_, replies - segments.first_row);
      gather(rows, segments);
      context().launch(merge_gathered, {dim3(rows, shape.query_heads), dim3(Page::kSize / 2)},
                       layer, index, segments, out);
    }
    if (prompts.rows > 0) gather(prompts.rows, {.count = 1, .first_row = replies});
  }

  int batch_;  // rows of replies
  Segments segments_;
};

}  // namespace

std::unique_ptr<Attention> make_tuned_sparse(Context& context, const AttentionSpec& spec) {
  return visit_page(spec.shape, [&]<class Dense>(Dense) -> std::unique_ptr<Attention> {
    return std::make_unique<TunedSparse<TokenPage<Dense>>>(context, spec);
  });
}

}  // namespace lockstep::cuda::attention
