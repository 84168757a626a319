// Attention split over the keys, on tensor cores. A layer is these kernels:
//
//   prepare_rows     norm, rotation and cache write; left to the next when every lane has one row
//   walk_segments    each row's softmax and sums, segment by segment (walker.cuh)
//   merge_segments   the fold of a row's segments, and the gate
//
// A step with few rows deals each tile's segments to many blocks. One with many rows fills the card
// without that, so one block folds them as it goes (work.cuh). The bits are the same.
#include <algorithm>
#include <map>
#include <stdexcept>

#include "backends/cuda/attention/attention.h"
#include "backends/cuda/attention/walker.cuh"
#include "backends/cuda/card.h"
#include "backends/cuda/rotation/basis.cuh"

namespace lockstep::cuda {
namespace attention {
namespace {

constexpr int kTileColumns = kTilePanels * kPanelColumns;
constexpr int kWalkersPerMultiprocessor = 2;
constexpr int kMostWalkers = 320;
constexpr size_t kSplitScratchBytes = size_t{128} << 20;

constexpr size_t slot_bytes(int heads, int head_size) {
  return heads * (head_size * sizeof(float) + sizeof(Softmax));
}

static_assert(kMostWalkers * kSlotsPerSpare * slot_bytes(kTileColumns, kMaxHeadSize) <=
              kSplitScratchBytes);

// Blocks: rows, KV heads. Warps: the key, the value, then any for the queries.
template <class Page, bool kBranches>
__global__ void __launch_bounds__((2 + kPanelColumns) * kWarpSize, 3)
    prepare_rows(LayerView layer, half* queries) {
#if __CUDA_ARCH__ >= 800
  allow_next_kernel();
  const int index = blockIdx.x;
  const int kv_head = blockIdx.y;
  if (index >= layer.step.counts->rows) return await_previous_kernel();
  const DeviceRow row = layer.step.rows[index];
  if (warp_index() >= 2) {
    const int heads = layer.shape.query_heads;
    const int group = heads / layer.shape.kv_heads;
    const HeadTransformer<Page::kGroups> transformer(for_page<Page>(layer.query_transform),
                                                     row.position);
    await_previous_kernel();
#pragma unroll 1
    for (int member = warp_index() - 2; member < group; member += kPanelColumns) {
      const int head = kv_head * group + member;
      store_query(transformer, transformer.load(layer.query(index, head)),
                  queries + (size_t(index) * heads + head) * Page::kSize);
    }
    return;
  }
  const bool values = warp_index() == 1;
  const DeviceLane lane = layer.step.lanes[row.lane];
  const Place place = kBranches ? layer.destination(lane, index - lane.first_row, kv_head)
                                : layer.cached(row.first_page, row.position, kv_head);
  const CacheWriter<Page> writer(layer, index, row.position, place, kv_head, values);
  await_previous_kernel();
  if constexpr (kBranches) {
    layer.commit(lane, index - lane.first_row, kv_head,
                 [&](const Place& from, const Place& to) { Page::copy(from, to, values); });
  }
  writer.store(writer.load());
#endif
}

// Blocks: teams, then the shares of the tiles. In Q8's decoding, two fit beside a GEMM's block.
template <class Page, Lanes kLanes>
__global__ void __maxnreg__(kLanes != Lanes::kSingleRows ? 255
                            : Page::kRotated             ? 128
                            : Page::kQ8                  ? 112
                                                         : 184)
    walk_segments(LayerView layer, Partials partials, Teams teams, Division division,
                  const half* queries) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ uint4 shared[];
  allow_next_kernel();
  const Work work = find_work < kLanes != Lanes::kSingleRows > (layer, division, blockIdx.y);
  if (work.rows == 0) return await_previous_kernel();
  using Block = Walker<Page, kLanes>;
  Block(layer, partials, work, teams, blockIdx.x,
        *reinterpret_cast<typename Block::Shared*>(shared))
      .run(queries);
#endif
}

// Blocks: rows, query heads. A thread has two neighbouring values. With a rotation, a head is a
// span.
__global__ void __launch_bounds__(kMaxHeadSize / 2, 8)
    merge_segments(LayerView layer, Partials partials, OperandView out, Rotation rotation) {
  constexpr int kBatch = 16;  // segments whose loads are in flight together
  allow_next_kernel();
  const int row = blockIdx.x;
  const int head = blockIdx.y;
  const int index = 2 * threadIdx.x;
  const int size = layer.shape.head_size;
  if (row >= layer.step.counts->rows) return await_previous_kernel();
  const int last_segment = segments_through(horizon(layer.step, row, layer.shape.causal)) - 1;
  if (rotation && warp_index() == 0) prefetch_factors(rotation, head);
  await_previous_kernel();

  const RowSlots place =
      partials.rows != nullptr ? partials.rows[row] : RowSlots{row * partials.segments};
  const int slots = place.offset_of(last_segment) + 1;
  const int first_partial = place.first * partials.heads + head;
  float2 gate{};
  if (layer.shape.gated) gate = *reinterpret_cast<const float2*>(layer.gate(row, head) + index);
  const float* source = partials.sums + size_t(first_partial) * size + index;
  const int stride = partials.heads * size;
  Softmax softmax;
  float2 sum{};
  for (int first = 0; first < slots; first += kBatch) {
    // Folding an empty softmax changes nothing.
    const int own_slot = first + lane_index() % kBatch;
    Softmax own;
    if (own_slot < slots) own = partials.softmaxes[first_partial + own_slot * partials.heads];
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
  if (!rotation) return;
  __syncthreads();
  if (warp_index() == 0) RotatedSpan<kWarpSize>(rotation, out, head, row, row + 1).store();
}

// What every layer uses in turn, by its size in bytes.
struct Scratch {
  std::map<size_t, DeviceArray<std::byte>> arrays;
};

constexpr size_t row_scratch_bytes(int heads, int head_size) {
  return heads * head_size * sizeof(half) + sizeof(RowSlots);
}

// The most rows of a step that the walkers get: the replies', if another route takes the prompts.
int walked_rows(const Routes& routes, const Capacity& capacity, const AttentionShape& shape) {
  if (!routes.admits(Route::kFlashAttention, shape)) return capacity.rows;
  return std::min(capacity.rows, StepBounds::of_rows(capacity.slots * kMaxTreeRows));
}

constexpr Teams teams_of(int group) {
  const int teams = divide_up(group, kTileColumns);
  return {teams, divide_up(group, teams)};
}

template <class Page>
class SplitAttention final : public Layer {
 public:
  SplitAttention(Context& context, const AttentionSpec& spec)
      : Layer(spec, context.capacity()),
        context_(context),
        hint_(context),
        most_rows_(walked_rows(context.routes(), context.capacity(), spec.shape)),
        group_(spec.shape.query_heads / spec.shape.kv_heads),
        teams_(teams_of(group_)),
        tile_rows_(kTileColumns / teams_.heads),
        resident_(
            std::min(kWalkersPerMultiprocessor * context.card().multiprocessors, kMostWalkers) /
            (spec.shape.kv_heads * teams_.per_kv_head)) {
    const int heads = spec.shape.query_heads;
    const size_t slot = slot_bytes(heads, Page::kSize);
    const size_t rows = most_rows_;
    // Slots are counted as if every tree were a chain.
    const int segments = segments_through(context.capacity().context - 1 + kMaxDrafts);
    const size_t slots = std::min(rows * segments, rows + kSplitScratchBytes / slot);
    most_single_rows_ = group_ <= kPanelColumns ? int(slots / segments) : 0;

    const size_t bytes = slots * slot + rows * row_scratch_bytes(heads, Page::kSize);
    auto& arrays = context.shared<Scratch>().arrays;
    queries_ = reinterpret_cast<half*>(arrays.try_emplace(bytes, bytes).first->second.data());
    auto* sums = reinterpret_cast<float*>(queries_ + rows * heads * Page::kSize);
    auto* softmaxes = reinterpret_cast<Softmax*>(sums + slots * heads * Page::kSize);
    partials_ = {sums, softmaxes, reinterpret_cast<RowSlots*>(softmaxes + slots * heads), segments,
                 heads};
  }

  std::string_view route() const override { return Routes::name(Route::kSplitAttention); }

  void run(const Step& /*step*/, const Rows& in, Operand& out) override {
    if (rows() > most_rows_) throw std::logic_error("split-attention got a prompt's rows");
    const LayerView layer = layer_view(context_, in);
    const StepBounds& bounds = context_.bounds();
    Partials partials = partials_;
    if (bounds.single_rows && !bounds.branches && rows() <= most_single_rows_) {
      partials.rows = nullptr;
      const int blocks = std::clamp(resident_, rows(), rows() * partials.segments);
      walk<Lanes::kSingleRows>(layer, partials, {1, blocks, 0}, blocks);
    } else {
      prepare(layer, std::min(group_, kPanelColumns));
      // Spare blocks remain for a deep lane, however many tiles lie beside it.
      const Division division{tile_rows_, resident_, resident_ / 2};
      const int tiles = std::min(rows(), (rows() + bounds.lanes * (tile_rows_ - 1)) / tile_rows_);
      const int blocks = std::max(division.blocks, tiles + division.least_spare);
      if (bounds.branches) {
        walk<Lanes::kTrees>(layer, partials, division, blocks);
      } else {
        walk<Lanes::kChains>(layer, partials, division, blocks);
      }
    }
    const OperandView filled = hint_.watch(view_to_fill(out));
    const Rotation rotation =
        Page::kSize == Rotation::kSpan ? RotationPromise::of_step(filled) : Rotation{};
    context_.launch(merge_segments, {dim3(rows(), partials.heads), dim3(Page::kSize / 2)}, layer,
                    partials, filled, rotation);
  }

  void store(const Step& /*step*/, const Rows& in) override {
    prepare(layer_view(context_, in), 0);
  }

 private:
  int rows() const { return std::min(context_.bounds().rows, context_.capacity().rows); }

  void prepare(const LayerView& layer, int query_warps) {
    context_.launch(
        context_.bounds().branches ? prepare_rows<Page, true> : prepare_rows<Page, false>,
        {dim3(rows(), layer.shape.kv_heads), dim3((2 + query_warps) * kWarpSize)}, layer, queries_);
  }

  template <Lanes kLanes>
  void walk(const LayerView& layer, const Partials& partials, const Division& division,
            int blocks) {
    static_assert(sizeof(typename Walker<Page, kLanes>::Shared) <= kAmpereSharedBytes);
    context_.launch(walk_segments<Page, kLanes>,
                    {dim3(layer.shape.kv_heads * teams_.per_kv_head, blocks), dim3(kWalkerThreads),
                     int(sizeof(typename Walker<Page, kLanes>::Shared))},
                    layer, partials, teams_, division, queries_);
  }

  Context& context_;
  RotationHint hint_;
  int most_rows_;
  int group_;  // query heads for each KV head
  Teams teams_;
  int tile_rows_;
  int resident_;          // walkers for each team that fill the card
  int most_single_rows_;  // that the kernel for single rows takes
  half* queries_;         // [row][head][index]
  Partials partials_;
};

}  // namespace
}  // namespace attention

std::unique_ptr<Attention> make_split_attention(Context& context, const AttentionSpec& spec) {
  return attention::visit_page(spec.shape, [&]<class Page>(Page) -> std::unique_ptr<Attention> {
    return std::make_unique<attention::SplitAttention<Page>>(context, spec);
  });
}

size_t attention_scratch_bytes(const Capacity& capacity) {
  using namespace attention;
  // The flash route takes less than the walkers for a prompt's row, but has a slab of its own.
  const size_t rows = capacity.rows + std::min(capacity.rows, capacity.slots * kMaxTreeRows);
  return kSplitScratchBytes + (size_t{66} << 20) +
         rows * (slot_bytes(128, kMaxHeadSize) + row_scratch_bytes(128, kMaxHeadSize));
}

}  // namespace lockstep::cuda
