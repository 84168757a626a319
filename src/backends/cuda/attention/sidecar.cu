// Prompts through a sidecar: each slab of a lane's keys is staged in FP16, attended to by the
// library, and merged with those before by its log-sums.
#include "backends/cuda/attention/sidecar.h"

#include "backends/cuda/attention/prompt_route.cuh"
#include "backends/cuda/attention/prompt_rows.cuh"
#include "backends/cuda/attention/staging.cuh"
#include "sidecar/sessions.h"

namespace lockstep::cuda {
namespace attention {

// Not in the unnamed namespace, where a build for sm_75 would find it unused.
struct QueryStore {
  uint16_t* queries;
  int first_row;
  AttentionShape shape;

  __device__ void operator()(int row, int kv_head, int member, int index, uint4 eight) const {
    const int head = kv_head * (shape.query_heads / shape.kv_heads) + member;
    const size_t start = (size_t(row - first_row) * shape.query_heads + head) * shape.head_size;
    *reinterpret_cast<uint4*>(queries + start + index) = eight;
  }
};

namespace {

using sidecar::Buffers;
using sidecar::Slab;

// Blocks: the slab's pages and the zeros after them, KV heads.
template <class Page>
__global__ void __launch_bounds__(kStagingThreads)
    stage_slab(LayerView layer, int lane_number, Slab slab, Buffers to) {
#if __CUDA_ARCH__ >= 800
  allow_next_kernel();
  const DeviceLane lane = layer.step.lanes[lane_number];
  const int kv_head = blockIdx.y;
  const int first = blockIdx.x * kPageTokens;
  const int count = max(0, min(slab.keys - first, kPageTokens));
  const std::byte* page =
      layer.cached(lane.first_page, slab.first + min(first, slab.keys - 1), kv_head).page;
  const auto offset = [&](int token, int index) {
    return (size_t(first + token) * layer.shape.kv_heads + kv_head) * Page::kSize + index;
  };
  await_previous_kernel();
  if (first == 0 && kv_head == 0 && threadIdx.x == 0) {
    *to.row_count = lane.rows;
    *to.key_count = slab.keys;
  }
  decode_page<Page>(
      page, count,
      [&](int token, int index, uint4 eight) {
        *reinterpret_cast<uint4*>(to.keys + offset(token, index)) = eight;
      },
      [&](int token, int index, uint4 even, uint4 odd) {
        const uint32_t evens[] = {even.x, even.y, even.z, even.w};
        const uint32_t odds[] = {odd.x, odd.y, odd.z, odd.w};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          *reinterpret_cast<uint32_t*>(to.values + offset(token + i, index)) =
              permute(evens[i / 2], odds[i / 2], i % 2 == 0 ? 0x5410 : 0x7632);
        }
      });
#endif
}

// Blocks: the lane's rows, query heads. A thread has two values.
__global__ void merge_slab(LayerView layer, int first_row, Slab slab, Buffers from, int limit_rows,
                           OperandView out) {
  allow_next_kernel();
  await_previous_kernel();
  const int row = blockIdx.x;
  const int head = blockIdx.y;
  const size_t pair = (size_t(row) * gridDim.y + head) * blockDim.x + threadIdx.x;
  const int sum = head * limit_rows + row;
  float2 result = __half22float2(reinterpret_cast<const half2*>(from.out)[pair]);
  float log_sum = from.log_sums[sum];

  auto* merged = reinterpret_cast<float2*>(from.merged_out);
  if (slab.first > 0) {
    const float earlier = from.merged_log_sums[sum];
    const float own_share = sigmoid(log_sum - earlier);
    const float earlier_share = sigmoid(earlier - log_sum);
    result = {result.x * own_share + merged[pair].x * earlier_share,
              result.y * own_share + merged[pair].y * earlier_share};
    log_sum = fmaxf(log_sum, earlier) + log1pf(expf(-fabsf(log_sum - earlier)));
  }
  if (!slab.last) {
    merged[pair] = result;
    __syncthreads();
    if (threadIdx.x == 0) from.merged_log_sums[sum] = log_sum;
    return;
  }

  const int index = 2 * threadIdx.x;
  const auto factor = [&](int at) {
    return (layer.shape.gated ? sigmoid(layer.gate(first_row + row, head)[at]) : 1) / kValueShrink;
  };
  out.store(first_row + row, head * layer.shape.head_size + index, result.x * factor(index),
            result.y * factor(index + 1));
}

class SidecarAttention final : public PromptRoute {
 public:
  SidecarAttention(Context& context, const AttentionSpec& spec, sidecar::Session& session)
      : PromptRoute(context, spec, std::string("sidecar:") + session.name()), session_(session) {}

 private:
  void attend(Context& context, const LayerView& layer, Operand& out) override {
    const Prompts prompts = context.prompts();
    const Buffers& buffers = session_.buffers();
    const AttentionShape& shape = layer.shape;
    prepare_prompts(context, layer, QueryStore{buffers.queries, prompts.first_row, shape});

    int lane_number = prompts.first_lane;
    for (const Lane& lane : prompts.lanes) {
      for (Slab slab; !slab.last;) {
        slab = session_.slab_at(lane, slab.first + slab.keys);
        stage(context, layer, lane_number, slab);
        // The queries give scores in powers of two.
        session_.attend(lane.first_row - prompts.first_row, lane.rows, slab.keys,
                        shape.causal && slab.last, std::numbers::ln2_v<float>);
        context.launch(merge_slab, {dim3(lane.rows, shape.query_heads), dim3(shape.head_size / 2)},
                       layer, lane.first_row, slab, buffers, session_.limits().rows,
                       view_to_fill(out));
      }
      ++lane_number;
    }
  }

  void stage(Context& context, const LayerView& layer, int lane_number, const Slab& slab) const {
    const int pages = round_up(slab.keys, LOCKSTEP_SIDECAR_TILE) / kPageTokens;
    visit_page(layer.shape, [&]<class Page>(Page) {
      context.launch(stage_slab<Page>, {dim3(pages, layer.shape.kv_heads), dim3(kStagingThreads)},
                     layer, lane_number, slab, session_.buffers());
    });
  }

  sidecar::Session& session_;
};

class DeviceMemory final : public sidecar::Memory {
 public:
  std::shared_ptr<std::byte> allocate(size_t bytes) override {
    const auto array = std::make_shared<DeviceArray<std::byte>>(bytes);
    return {array, array->data()};
  }
  void copy(void* to, const void* from, size_t bytes) override { cuda::copy(to, from, bytes); }
  void* stream() override { return cuda::stream(); }
};

struct DeviceSessions : sidecar::Sessions {
  DeviceSessions(const std::string& path, const Capacity& capacity)
      : Sessions(path, capacity, std::make_unique<DeviceMemory>()) {}
};

}  // namespace
}  // namespace attention

std::unique_ptr<Attention> make_sidecar_attention(Context& context, const AttentionSpec& spec) {
  const std::string& path = context.routes().options().attention_sidecar;
  if (path.empty()) return nullptr;
  const AttentionShape& shape = spec.shape;
  const char* obstacle = context.routes().admits(Route::kSplitAttention, shape)
                             ? ""
                             : "it reads the cache of split-attention, which is not in use";
  sidecar::Session* session =
      context.shared<attention::DeviceSessions>(path, context.capacity())
          .find({shape.query_heads, shape.kv_heads, shape.head_size}, obstacle);
  if (session == nullptr) return nullptr;
  return std::make_unique<attention::SidecarAttention>(context, spec, *session);
}

}  // namespace lockstep::cuda
