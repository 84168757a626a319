// A block drafter's attention on tensor cores, in one launch.
//
// A block takes a tile of 8 rows x 4 query heads of one KV head, over one segment of the lane's
// context, which streams through shared memory in stages. Each half of the queries has four warps,
// and each of those a run of every stage. The first segment also has the lane's own keys. The last
// block of a tile to finish merges the segments, in their order.
#include <algorithm>
#include <bit>

#include "backends/cuda/attention/head.cuh"
#include "backends/cuda/card.h"
#include "backends/cuda/drafter/rings.cuh"
#include "backends/cuda/drafter/warp_attention.cuh"
#include "backends/cuda/overlap.cuh"

namespace lockstep::cuda::drafter {
namespace {

constexpr int kTileRows = 8;
constexpr int kTileHeads = 4;
constexpr int kQueries = kTileRows * kTileHeads;
constexpr int kRuns = 4;
constexpr int kStageKeys = kRuns * kRun;
constexpr int kBuffers = 3;
constexpr int kThreads = kTileRows * kWarpSize;
constexpr int kSegmentStages = 4;  // at most, until there are kMostSegments
constexpr int kMostSegments = 8;
constexpr size_t kScratchBytes = size_t{24} << 20;
static_assert(kThreads == kQueries * Slice::kPerGroup && kMaxTreeRows == kRun);

// Under half of a Hopper's, so that a block fits beside one of a projection.
union Shared {
  Entry stages[kBuffers][kStageKeys];  // the last starts with the own keys, then the queries
  Gathered gathered[kRuns][kQueries];
};
static_assert(sizeof(Shared) <= kAmpereSharedBytes);

constexpr int segments_for(int keys) {
  return std::clamp(divide_up(keys, kSegmentStages * kStageKeys), 1, int{kMostSegments});
}

constexpr int head_tiles(const BlockAttentionShape& shape) {
  return divide_up(shape.query_heads / shape.kv_heads, kTileHeads);
}

struct Launch {
  RingLayer layer;
  DeviceStep step;
  RowsView in;
  OperandView out;
  int first_lane;
  Gathered* partials;  // [lane of the launch][tile][segment][query]
  unsigned* arrivals;  // [lane of the launch][tile], and zero between launches
};

// Blocks: the tiles of each KV head, segments, lanes.
#if __CUDA_ARCH__ >= 800
class Tile {
 public:
  __device__ Tile(const Launch& launch, Shared& shared)
      : launch_(launch),
        layer_(launch.layer),
        shared_(shared),
        lane_(launch.step.lanes[launch.first_lane + blockIdx.z]) {
    const int tile = blockIdx.x / layer_.shape.kv_heads;
    kv_head_ = blockIdx.x % layer_.shape.kv_heads;
    ring_ = layer_.ring(lane_.slot, kv_head_);
    first_head_ = kv_head_ * heads() + tile % head_tiles(layer_.shape) * kTileHeads;
    first_row_ = tile / head_tiles(layer_.shape) * kTileRows;

    const int oldest = layer_.first_seen(lane_.position);
    const int stages = divide_up(lane_.position - oldest, kStageKeys);
    segments_ = segments_for(lane_.position - oldest);
    const auto cut = [&](int segment) {
      return min(oldest + segment * stages / segments_ * kStageKeys, lane_.position);
    };
    begin_ = cut(blockIdx.y);
    end_ = cut(blockIdx.y + 1);
  }

  __device__ bool idle() const { return blockIdx.y >= segments_ || first_row_ >= lane_.rows; }

  __device__ void run() {
    request(begin_, 0);
    request(begin_ + kStageKeys, 1);
    prefetch(begin_ + 2 * kStageKeys);
    prepare();
    __syncthreads();
    walk();
    __syncthreads();
    finish();
  }

 private:
  using Transformer = attention::HeadTransformer<kHeadSize / kKvGroup>;
  static constexpr int kChunks = 2 * kHeadSize * sizeof(half) / 16;  // of an entry
  static_assert(kChunks == kWarpSize);

  __device__ int heads() const { return layer_.shape.query_heads / layer_.shape.kv_heads; }
  __device__ int end_head() const { return (kv_head_ + 1) * heads(); }
  __device__ Entry* own_keys() const { return shared_.stages[kBuffers - 1]; }
  __device__ Entry* queries() const { return own_keys() + kRun; }

  // Starts copying the stage at position `first`, with zeros past the segment's end. It forms one
  // group of copies, even an empty one.
  __device__ void request(int first, int buffer) const {
    if (first < end_) {
      const half* ring = ring_ + lane_index() * 8;
      const int start = first % layer_.tokens;
#pragma unroll
      for (int i = 0; i < kStageKeys; i += kTileRows) {
        const int key = i + warp_index();
        const int entry = start + key < layer_.tokens ? start + key : start + key - layer_.tokens;
        const uint32_t to = shared_address(&shared_.stages[buffer][key]) + lane_index() * 16;
        start_copy(to, ring + size_t(entry) * 2 * kHeadSize, first + key < end_ ? 16 : 0);
      }
    }
    commit_copies();
  }

  // Brings two stages into L2, half an entry for each thread.
  __device__ void prefetch(int first) const {
    const int position = first + threadIdx.x / 2;
    if (position >= end_) return;
    const half* part = layer_.entry(lane_.slot, kv_head_, position) + threadIdx.x % 2 * kHeadSize;
    const size_t address = __cvta_generic_to_global(part);
    asm volatile("prefetch.global.L2 [%0]; prefetch.global.L2 [%0 + 128];" ::"l"(address));
  }

  __device__ static void put(const Transformer& transformer, const Transformer::Input& input,
                             half* to) {
    float head[kHeadSize / kKvGroup];
    transformer.apply(input, head);
#pragma unroll
    for (int i = 0; i < kHeadSize / kKvGroup; ++i) {
      to[Transformer::index(i)] = attention::clamped_half(head[i]);
    }
  }

  // Waits for the projection. A warp then prepares the queries of one row, and two own entries.
  // A short tile repeats its last row and head.
  __device__ void prepare() const {
    const int query_row = min(first_row_ + warp_index(), lane_.rows - 1);
    const int key_rows[] = {min(warp_index(), lane_.rows - 1),
                            min(warp_index() + kTileRows, lane_.rows - 1)};
    const Transformer for_queries(layer_.query_transform, lane_.position + query_row);
    const Transformer for_keys[] = {{layer_.key_transform, lane_.position + key_rows[0]},
                                    {layer_.key_transform, lane_.position + key_rows[1]}};
    const Transformer for_values(attention::Transform{}, 0);
    await_previous_kernel();

    const auto head = [&](int row, int index) {
      return launch_.in.row(lane_.first_row + row) + index * kHeadSize;
    };
    Transformer::Input inputs[kTileHeads];
#pragma unroll
    for (int i = 0; i < kTileHeads; ++i) {
      inputs[i] = for_queries.load(head(query_row, min(first_head_ + i, end_head() - 1)));
    }
    if (blockIdx.y == 0) {
      const int key_head = layer_.shape.query_heads + kv_head_;
      Transformer::Input keys[2], values[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        keys[i] = for_keys[i].load(head(key_rows[i], key_head));
        values[i] = for_values.load(head(key_rows[i], key_head + layer_.shape.kv_heads));
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Entry& entry = own_keys()[warp_index() + i * kTileRows];
        put(for_keys[i], keys[i], entry.key);
        put(for_values, values[i], entry.value);
      }
    }
#pragma unroll
    for (int i = 0; i < kTileHeads; ++i) {
      attention::store_query(for_queries, inputs[i], queries()[warp_index() * kTileHeads + i].key);
    }
  }

  // Leaves what each warp has gathered in shared memory.
  __device__ void walk() const {
    const int first_query = warp_index() / kRuns * kRun;
    const int run = warp_index() % kRuns;
    WarpAttention attention(queries() + first_query);
    // Rows past the lane's end may see nothing, and are never stored.
    const int position =
        lane_.position + first_row_ + (first_query + WarpAttention::query(0)) / kTileHeads;
    const int positions[] = {position, position + kRun / 2 / kTileHeads};
    const auto seen = [&](int side, int start, int end) {
      return int2{positions[side] - layer_.window + 1 - start, end - start};
    };
    if (blockIdx.y == 0 && run == 0) {
      attention.add(own_keys(), {seen(0, lane_.position, layer_.end_seen(lane_, positions[0])),
                                 seen(1, lane_.position, layer_.end_seen(lane_, positions[1]))});
    }
    for (int first = begin_, buffer = 0; first < end_; first += kStageKeys) {
      // After the barrier this stage is complete, and no warp reads the buffer before it.
      await_copies<1>();
      __syncthreads();
      request(first + 2 * kStageKeys, buffer == 0 ? kBuffers - 1 : buffer - 1);
      const int start = first + run * kRun;
      attention.add(&shared_.stages[buffer][run * kRun],
                    {seen(0, start, end_), seen(1, start, end_)});
      buffer = buffer == kBuffers - 1 ? 0 : buffer + 1;
    }
    __syncthreads();
    attention.write(&shared_.gathered[run][first_query]);
  }

  __device__ void finish() const {
    const int query = threadIdx.x / Slice::kPerGroup;
    const int slice = threadIdx.x % Slice::kPerGroup;
    GatheredSlice gathered = merge<kRuns>(&shared_.gathered[0][query], kQueries, kRuns, slice,
                                          [](const auto* from) { return *from; });
    if (segments_ > 1) {
      const int tile = blockIdx.z * gridDim.x + blockIdx.x;
      Gathered* partials = launch_.partials + tile * gridDim.y * kQueries + query;
      gathered.write(partials[blockIdx.y * kQueries], slice);
      if (!arrives_last(launch_.arrivals + tile)) return;
      gathered = merge<kMostSegments>(partials, kQueries, segments_, slice,
                                      [](const auto* from) { return __ldcg(from); });
    }
    const int row = first_row_ + query / kTileHeads;
    const int head = first_head_ + query % kTileHeads;
    if (row < lane_.rows && head < end_head()) {
      gathered.mean().store(launch_.out, lane_.first_row + row, head, slice);
    }
  }

  // Through the barriers, one thread's release and acquire order every thread's accesses.
  __device__ bool arrives_last(unsigned* arrivals) const {
    __syncthreads();
    int earlier = 0;
    if (threadIdx.x == 0) {
      asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                   : "=r"(earlier)
                   : "l"(__cvta_generic_to_global(arrivals)), "r"(segments_ - 1)
                   : "memory");
    }
    return __syncthreads_or(earlier == segments_ - 1);
  }

  const Launch& launch_;
  const RingLayer& layer_;
  Shared& shared_;
  const DeviceLane& lane_;
  const half* ring_;
  int kv_head_, first_head_;
  int first_row_;  // in the lane
  int segments_;
  int begin_, end_;  // the segment's positions
};
#endif

__global__ void __launch_bounds__(kThreads, 2) attend_tiles(const __grid_constant__ Launch launch) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(32) char memory[];
  allow_next_kernel();
  if (launch.first_lane + blockIdx.z >= launch.step.counts->lanes) return await_previous_kernel();
  Tile tile(launch, *reinterpret_cast<Shared*>(memory));
  if (tile.idle()) return await_previous_kernel();
  tile.run();
#endif
}

class TiledAttention final : public Rings {
 public:
  TiledAttention(Context& context, const BlockAttentionSpec& spec) : Rings(context, spec) {
    size_t lane_blocks = 0;
    for (const RingLayer& layer : layers()) {
      const dim3 blocks = lane_grid(layer, kMaxTreeRows);
      lane_blocks = std::max<size_t>(lane_blocks, blocks.x * blocks.y);
    }
    const size_t affordable = kScratchBytes / (kQueries * sizeof(Gathered));
    const size_t blocks = std::clamp(affordable, lane_blocks,
                                     lane_blocks * StepBounds::of_lanes(context.capacity().slots));
    partials_ = DeviceArray<Gathered>(blocks * kQueries);
    arrivals_ = DeviceArray<unsigned>(blocks);
  }

  std::string_view route() const override { return Routes::name(Route::kBlockAttention); }

  // Lanes that the scratch memory cannot hold take further launches.
  void run(const Step& /*step*/, int layer, const Rows& in, Operand& out) override {
    const StepBounds& bounds = context().bounds();
    const int rows =
        bounds.lookahead > 0 ? 1 + bounds.lookahead : std::min(bounds.rows, kMaxTreeRows);
    const int lanes = bounds.lanes;
    dim3 blocks = lane_grid(layers()[layer], rows);
    blocks.z = std::min<int>(lanes, std::bit_floor(arrivals_.size() / (blocks.x * blocks.y)));
    for (int first = 0; first < lanes; first += blocks.z) {
      context().launch(attend_tiles, {blocks, kThreads, sizeof(Shared)},
                       {layers()[layer], context().step(), view(in), view_to_fill(out), first,
                        partials_.data(), arrivals_.data()});
    }
  }

 private:
  static dim3 lane_grid(const RingLayer& layer, int rows) {
    return dim3(layer.shape.kv_heads * head_tiles(layer.shape) * divide_up(rows, kTileRows),
                segments_for(layer.window - 1));
  }

  DeviceArray<Gathered> partials_;
  DeviceArray<unsigned> arrivals_;
};

}  // namespace

std::unique_ptr<BlockAttention> make_tiled_attention(Context& context,
                                                     const BlockAttentionSpec& spec) {
  return std::make_unique<TiledAttention>(context, spec);
}

}  // namespace lockstep::cuda::drafter
