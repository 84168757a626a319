// Attention split over the keys, on tensor cores. A layer is these kernels:
//
//   store_rows       norm, rotation and cache write; left to the next when every lane has one row
//   walk_segments    each row's softmax and sums, segment by segment (walker.cuh)
//   merge_segments   the fold of a row's segments, and the gate
//
// A step with few rows deals each tile's segments to many blocks. One with many rows fills the card
// without that, so one block folds them as it goes and needs little scratch. The bits are the same.
#include <algorithm>
#include <map>

#include "backends/cuda/attention/attention.h"
#include "backends/cuda/attention/walker.cuh"

namespace lockstep::cuda {
namespace attention {
namespace {

constexpr int kTileRows = kWarps;
constexpr int kMostTilesToSplit = 64;
constexpr int kWalkersPerMultiprocessor = 2;
constexpr size_t kSplitScratchBytes = size_t{128} << 20;

constexpr size_t slot_bytes(int heads, int head_size) {
  return heads * (head_size * sizeof(float) + sizeof(Softmax));
}

// Blocks: rows, KV heads. Warps: the key, the value.
template <class Page>
__global__ void __launch_bounds__(2 * kWarpSize) store_rows(LayerView layer) {
#if __CUDA_ARCH__ >= 800
  allow_next_kernel();
  if (blockIdx.x >= layer.step.counts->rows) return await_previous_kernel();
  const DeviceRow row = layer.step.rows[blockIdx.x];
  const CacheWriter<Page> writer(layer, blockIdx.x, row.position, row.first_page, blockIdx.y,
                                 warp_index() == 1);
  await_previous_kernel();
  writer.store(writer.load());
#endif
}

// Blocks: KV heads, then the shares of the tiles. In decoding, two fit beside a block of the GEMM.
template <class Page, int kRows>
__global__ void __maxnreg__(kRows > 1   ? 255
                            : Page::kQ8 ? 112
                                        : 168) walk_segments(LayerView layer, Partials partials) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ uint4 shared[];
  allow_next_kernel();
  const Work work = find_work<kRows>(layer.step, blockIdx.y, gridDim.y, !partials.folded());
  if (work.rows == 0) return await_previous_kernel();
  using Block = Walker<Page, kRows>;
  Block(layer, partials, work, blockIdx.x, *reinterpret_cast<typename Block::Shared*>(shared))
      .run();
#endif
}

// Blocks: rows, query heads. A thread has two neighbouring values.
__global__ void __launch_bounds__(kMaxHeadSize / 2, 8)
    merge_segments(LayerView layer, Partials partials, OperandView out) {
  constexpr int kBatch = 16;  // segments whose loads are in flight together
  allow_next_kernel();
  const int row = blockIdx.x;
  const int head = blockIdx.y;
  const int index = 2 * threadIdx.x;
  const int size = layer.shape.head_size;
  if (row >= layer.step.counts->rows) return await_previous_kernel();
  const int slots = min(segments_through(layer.step.rows[row].position), partials.slots);
  await_previous_kernel();

  float2 gate{};
  if (layer.shape.gated) gate = *reinterpret_cast<const float2*>(layer.gate(row, head) + index);
  const float* source = partials.sums + size_t(partials.index(row, 0, head)) * size + index;
  const int stride = partials.heads * size;
  Softmax softmax;
  float2 sum{};
  for (int first = 0; first < slots; first += kBatch) {
    // Folding an empty softmax changes nothing.
    const int own_slot = first + lane_index() % kBatch;
    Softmax own;
    if (own_slot < slots) own = partials.softmaxes[partials.index(row, own_slot, head)];
    float2 parts[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i, source += stride) {
      if (first + i < slots) parts[i] = *reinterpret_cast<const float2*>(source);
    }
    __syncwarp();  // keeps the compiler from moving each load down to its use
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float2 weights = softmax.fold(
          {__shfl_sync(kWholeWarp, own.top, i), __shfl_sync(kWholeWarp, own.total, i)});
      sum = {blend(sum.x, parts[i].x, weights), blend(sum.y, parts[i].y, weights)};
    }
  }
  // Adding zero gives every zero one sign, whatever empty folds and masked keys did to it.
  const auto finish = [&](float value, float gate_input) {
    return __fadd_rn(__fdividef(value, softmax.total), 0) *
           (layer.shape.gated ? sigmoid(gate_input) : 1);
  };
  out.store(row, head * size + index, finish(sum.x, gate.x), finish(sum.y, gate.y));
}

// The partials of every layer, by their size in bytes.
struct Scratch {
  std::map<size_t, DeviceArray<std::byte>> arrays;
};

template <class Page>
class SplitAttention final : public Layer {
 public:
  SplitAttention(Context& context, const AttentionSpec& spec)
      : Layer(spec, context.capacity()),
        context_(context),
        segments_(segments_through(context.capacity().context - 1)) {
    const int heads = spec.shape.query_heads;
    const size_t slot = slot_bytes(heads, Page::kSize);
    const int rows = context.capacity().rows;
    split_rows_ = std::min<size_t>(std::min(rows, kMostTilesToSplit * kTileRows),
                                   kSplitScratchBytes / (segments_ * slot));
    const size_t slots = std::max(split_rows_ * segments_, rows);
    auto& arrays = context.shared<Scratch>().arrays;
    std::byte* scratch = arrays.try_emplace(slots * slot, slots * slot).first->second.data();
    auto* sums = reinterpret_cast<float*>(scratch);
    partials_ = {sums, reinterpret_cast<Softmax*>(sums + slots * heads * Page::kSize), 1, heads};
  }

  std::string_view route() const override { return Routes::name(Route::kSplitAttention); }

  void run(const Step& /*step*/, const Rows& in, Operand& out) override {
    const LayerView layer = layer_view(context_, in);
    const AttentionShape& shape = layer.shape;
    const StepBounds& bounds = context_.bounds();
    const int rows = std::min(bounds.rows, context_.capacity().rows);
    Partials partials = partials_;
    if (rows <= split_rows_ && (bounds.single_rows || rows / kTileRows < kMostTilesToSplit)) {
      partials.slots = segments_;
    }
    if (bounds.single_rows && !partials.folded()) {
      walk<1>(layer, partials, rows);
    } else {
      context_.launch(store_rows<Page>, {dim3(rows, shape.kv_heads), dim3(2 * kWarpSize)}, layer);
      // A lane may have a short tile at either end.
      walk<kTileRows>(layer, partials, std::min(rows, rows / kTileRows + 2 * bounds.lanes));
    }
    context_.launch(merge_segments, {dim3(rows, shape.query_heads), dim3(Page::kSize / 2)}, layer,
                    partials, view_to_fill(out));
  }

  void store(const Step& /*step*/, const Rows& in) override {
    const LayerView layer = layer_view(context_, in);
    context_.launch(store_rows<Page>,
                    {dim3(context_.bounds().rows, layer.shape.kv_heads), dim3(2 * kWarpSize)},
                    layer);
  }

 private:
  template <int kRows>
  void walk(const LayerView& layer, const Partials& partials, int tiles) {
    const int kv_heads = layer.shape.kv_heads;
    const int resident = kWalkersPerMultiprocessor * context_.card().multiprocessors / kv_heads;
    const int blocks = std::clamp(resident, tiles, tiles * partials.slots);
    context_.launch(walk_segments<Page, kRows>,
                    {dim3(kv_heads, blocks), dim3(kWalkerThreads),
                     int(sizeof(typename Walker<Page, kRows>::Shared))},
                    layer, partials);
  }

  Context& context_;
  int segments_;    // of the longest sequence
  int split_rows_;  // the most for which the scratch has a slot for every segment
  Partials partials_;
};

template <int kSize>
std::unique_ptr<Attention> make_for_size(Context& context, const AttentionSpec& spec) {
  if (spec.shape.format == KvFormat::kQ8) {
    return std::make_unique<SplitAttention<Page<kSize, KvFormat::kQ8>>>(context, spec);
  }
  return std::make_unique<SplitAttention<Page<kSize, KvFormat::kF16>>>(context, spec);
}

}  // namespace
}  // namespace attention

std::unique_ptr<Attention> make_split_attention(Context& context, const AttentionSpec& spec) {
  switch (spec.shape.head_size) {
    case 64:
      return attention::make_for_size<64>(context, spec);
    case 128:
      return attention::make_for_size<128>(context, spec);
    default:
      return attention::make_for_size<256>(context, spec);
  }
}

size_t attention_scratch_bytes(const Capacity& capacity) {
  return std::max(attention::kSplitScratchBytes,
                  capacity.rows * attention::slot_bytes(128, attention::kMaxHeadSize));
}

}  // namespace lockstep::cuda
