// The rings, and a block drafter's attention for any shape on any card. In both kernels thread x
// has values x and x + head_size / 2 of a head, which turn together.
#include <algorithm>

#include "backends/cuda/drafter/rings.cuh"
#include "backends/cuda/ops.h"
#include "backends/cuda/overlap.cuh"

namespace lockstep::cuda {
namespace drafter {
namespace {

using attention::kMaxHeadSize;
using attention::Transform;

constexpr int kStoreThreads = 256;

__device__ float2 load_pair(const float* head) {
  return {head[threadIdx.x], head[threadIdx.x + blockDim.x]};
}

__device__ void store_pair(half* head, float2 pair) {
  head[threadIdx.x] = attention::clamped_half(pair.x);
  head[threadIdx.x + blockDim.x] = attention::clamped_half(pair.y);
}

// The norm and rotation of a head for each threadIdx.y.
class PairTransformer {
 public:
  // Reads only constants.
  __device__ PairTransformer(const Transform& transform, int position)
      : transform_(transform),
        first_(weights(threadIdx.x, position)),
        second_(weights(threadIdx.x + blockDim.x, position)) {}

  // The whole block calls this.
  __device__ float2 operator()(float2 pair) const {
    alignas(16) __shared__ float squares[kStoreThreads];
    float* own = squares + threadIdx.y * blockDim.x;
    own[threadIdx.x] = pair.x * pair.x + pair.y * pair.y;
    __syncthreads();
    float sum = 0;
    for (int i = 0; i < blockDim.x; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(own + i);
      sum += (four.x + four.y) + (four.z + four.w);
    }
    __syncthreads();
    const float factor = transform_.norm_factor(sum, 2 * blockDim.x);
    return {attention::transformed(pair.x, pair.y, first_, factor),
            attention::transformed(pair.y, pair.x, second_, factor)};
  }

 private:
  __device__ float2 weights(int index, int position) const {
    return transform_.weights(index, transform_.constants(index), position);
  }

  Transform transform_;
  float2 first_;
  float2 second_;
};

// Blocks: rows, layers, runs of KV heads. Threads: pairs, KV heads.
__global__ void store_context(const RingLayer* layers, DeviceStep step, LaneCut cut, RowsView in) {
  allow_next_kernel();
  const RingLayer layer = layers[blockIdx.y];
  const int row = blockIdx.x;
  if (row >= step.counts->rows) return await_previous_kernel();
  const DeviceLane& lane = step.lanes[step.rows[row].lane];
  const int left = lane.first_row + cut.rows_of(step.rows[row].lane, lane.rows) - row;
  if (left <= 0 || left > layer.tokens) return await_previous_kernel();

  const int size = layer.shape.head_size;
  const int wanted = blockIdx.z * blockDim.y + threadIdx.y;
  const int head = min(wanted, layer.shape.kv_heads - 1);
  const int position = step.rows[row].position;
  const PairTransformer transformer(layer.key_transform, position);
  half* entry = layer.entry(lane.slot, head, position);
  const float* source = in.row(row) + blockIdx.y * layer.shape.context_width() + head * size;
  await_previous_kernel();

  const float2 value = load_pair(source + layer.shape.kv_heads * size);
  const float2 key = transformer(load_pair(source));
  if (wanted != head) return;
  store_pair(entry, key);
  store_pair(entry + size, value);
}

// Blocks: rows, query heads. A thread also scores one key of each run.
__global__ void attend_portably(RingLayer layer, DeviceStep step, RowsView in, OperandView out) {
  __shared__ half own[kMaxTreeRows][2 * kMaxHeadSize];
  __shared__ float query[kMaxHeadSize];
  __shared__ float scores[kMaxHeadSize / 2];
  allow_next_kernel();
  await_previous_kernel();
  const int row = blockIdx.x;
  if (row >= step.counts->rows) return;
  const DeviceLane lane = step.lanes[step.rows[row].lane];
  const int position = step.rows[row].position;
  const int size = layer.shape.head_size;
  const int head = blockIdx.y;
  const int kv_head = head / (layer.shape.query_heads / layer.shape.kv_heads);
  const int thread = threadIdx.x;
  const int threads = blockDim.x;

  for (int i = 0; i < lane.rows; ++i) {
    const float* key = in.row(lane.first_row + i) + layer.shape.output_width() + kv_head * size;
    store_pair(own[i], PairTransformer(layer.key_transform, lane.position + i)(load_pair(key)));
    store_pair(own[i] + size, load_pair(key + layer.shape.kv_heads * size));
  }
  const float2 pair =
      PairTransformer(layer.query_transform, position)(load_pair(in.row(row) + head * size));
  query[thread] = pair.x;
  query[thread + threads] = pair.y;

  const auto entry = [&](int at) -> const half* {
    return at < lane.position ? layer.entry(lane.slot, kv_head, at) : own[at - lane.position];
  };
  float top = -INFINITY;
  float total = 0;
  float2 sums{};
  const int end = layer.end_seen(lane, position);
  for (int first = layer.first_seen(position); first < end; first += threads) {
    const int count = min(threads, end - first);
    __syncthreads();
    if (thread < count) {
      const half* key = entry(first + thread);
      float dot = 0;
      for (int i = 0; i < size; ++i) dot += query[i] * __half2float(key[i]);
      scores[thread] = dot / sqrtf(float(size));
    }
    __syncthreads();
    const float earlier_top = top;
    for (int i = 0; i < count; ++i) top = fmaxf(top, scores[i]);
    const float decay = expf(earlier_top - top);
    total *= decay;
    sums = {sums.x * decay, sums.y * decay};
    for (int i = 0; i < count; ++i) {
      const float weight = expf(scores[i] - top);
      const half* value = entry(first + i) + size;
      total += weight;
      sums.x += weight * __half2float(value[thread]);
      sums.y += weight * __half2float(value[thread + threads]);
    }
  }
  out.store(row, head * size + thread, sums.x / total);
  out.store(row, head * size + thread + threads, sums.y / total);
}

class PortableAttention final : public Rings {
 public:
  using Rings::Rings;

  std::string_view route() const override { return kPortableRoute; }

  void run(const Step& /*step*/, int layer, const Rows& in, Operand& out) override {
    const BlockAttentionShape& shape = layers()[layer].shape;
    context().launch(attend_portably,
                     {dim3(context().bounds().rows, shape.query_heads), dim3(shape.head_size / 2)},
                     layers()[layer], context().step(), view(in), view_to_fill(out));
  }
};

}  // namespace

Rings::Rings(Context& context, const BlockAttentionSpec& spec)
    : context_(context), frequencies_(spec.frequencies) {
  for (const BlockAttentionSpec::Layer& layer : spec.layers) {
    const size_t slot_bytes = spec.shape.slot_bytes(layer.window);
    std::byte* entries = rings_.emplace_back(slot_bytes * context.capacity().slots).data();
    layers_.push_back({spec.shape, keep_transform(layer.query_norm), keep_transform(layer.key_norm),
                       layer.window, layer.causal,
                       int(slot_bytes / sizeof(half) / spec.shape.context_width()),
                       reinterpret_cast<half*>(entries)});
  }
  device_layers_ = DeviceArray<RingLayer>(layers_);
}

Transform Rings::keep_transform(const Norm& norm) {
  return {gains_.emplace_back(norm.gain).data(), norm.epsilon, frequencies_.data(),
          int(frequencies_.size())};
}

Region Rings::region(size_t layer, int slot) const {
  const size_t size = rings_[layer].size() / context_.capacity().slots;
  return {rings_[layer].data() + slot * size, size};
}

void Rings::list_regions(int slot, std::vector<Region>& regions) const {
  for (size_t layer = 0; layer < rings_.size(); ++layer) regions.push_back(region(layer, slot));
}

void Rings::store(const Step& /*step*/, const Rows& in) {
  const BlockAttentionShape& shape = layers_.front().shape;
  const int pairs = shape.head_size / 2;
  const int heads = std::min(shape.kv_heads, kStoreThreads / pairs);
  const Grid grid{dim3(context_.bounds().rows, layers_.size(), divide_up(shape.kv_heads, heads)),
                  dim3(pairs, heads)};
  const auto launch = [&](LaneCut cut) {
    context_.launch(store_context, grid, device_layers_.data(), context_.step(), cut, view(in));
  };
  context_.for_each_snapshot([&](const Lane& lane, LaneCut cut, const Snapshot& snapshot) {
    launch(cut);
    for (size_t layer = 0; layer < rings_.size(); ++layer) {
      const Region ring = region(layer, lane.slot);
      context_.queue_copy(snapshot.place_of(ring), ring);
    }
  });
  launch({});
}

}  // namespace drafter

std::unique_ptr<BlockAttention> make_block_attention(Context& context,
                                                     const BlockAttentionSpec& spec) {
  if (context.routes().admits(Route::kBlockAttention, spec.shape)) {
    return drafter::make_tiled_attention(context, spec);
  }
  return std::make_unique<drafter::PortableAttention>(context, spec);
}

}  // namespace lockstep::cuda
