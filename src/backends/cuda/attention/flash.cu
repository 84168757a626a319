// Attention for prompts, with wgmma. A layer is these kernels (flash_plan.h has the terms):
//
//   prepare_prompt_rows   the cache, and the queries in FP16 (prompt_rows.cuh)
//   stage_slab            for each slab: its keys and values in FP16
//   attend_to_slab        and its units, which a block for each multiprocessor takes in turn
//
// Between a row's segments its sums rest in FP32, so the scratch does not grow with the context.
#include <map>

#include "backends/cuda/attention/flash_block.cuh"
#include "backends/cuda/attention/prompt_route.cuh"
#include "backends/cuda/attention/prompt_rows.cuh"

namespace lockstep::cuda {
namespace flash {
namespace {

constexpr int kBlockThreads = kGroupThreads + kTileWarps * kWarpSize;
constexpr size_t kLeastSlabBytes = size_t{64} << 20;

// Blocks: the slab's pages, KV heads. It also clears the counters for the next kernel.
template <class Page>
__global__ void __launch_bounds__(attention::kStagingThreads)
    stage_slab(const __grid_constant__ Job job) {
#if LOCKSTEP_HOPPER
  allow_next_kernel();
  const int staged_page = blockIdx.x;
  const int kv_head = blockIdx.y;
  const Slab::Part& part = job.slab.part_at(&Slab::Part::staged_page, staged_page);
  const int page = part.first_page + staged_page - part.staged_page;
  const std::byte* stored =
      job.layer.page(job.layer.step.rows[part.chunk.first_row].first_page + page, kv_head);
  half* keys = job.workspace.keys_of(job.layer.shape, staged_page, kv_head);
  half* values = keys + kPageTokens * Page::kSize;
  await_previous_kernel();

  attention::decode_page<Page>(
      stored, part.chunk.length() - page * kPageTokens,
      [&](int token, int index, uint4 eight) {
        Swizzled{Page::kSize}.store(keys, token, index, eight);
      },
      [&](int token, int index, uint4 even, uint4 odd) {
        Swizzled{kPageTokens}.store(values, index, token, even);
        Swizzled{kPageTokens}.store(values, index + 1, token, odd);
      });
  if (kv_head > 0) return;
  const int counters = Workspace::counters_for(job.slab.tiles);
  for (int i = staged_page * blockDim.x + threadIdx.x; i < counters; i += gridDim.x * blockDim.x) {
    job.workspace.counters[i] = 0;
  }
#endif
}

template <int kSize>
__global__ void __launch_bounds__(kBlockThreads, 1)
    attend_to_slab(const __grid_constant__ Job job) {
#if LOCKSTEP_HOPPER
  extern __shared__ __align__(Swizzled::kAlignment) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<kSize>*>(memory);
  allow_next_kernel();
  if (threadIdx.x == 0) shared.init();
  __syncthreads();
  await_previous_kernel();
  const int warp = __shfl_sync(kWholeWarp, attention::warp_index(), 0);
  if (warp < kTileWarps) {
    raise_registers<240>();
    Consumer<kSize>(job, shared, warp).run();
  } else {
    lower_registers<24>();
    if (warp == kTileWarps) Producer<kSize>(job, shared).run();
  }
#endif
}

// The scratch holds the step's queries and sums, and a slab takes all that they leave.
class Arena {
 public:
  Arena(const AttentionShape& shape, const Capacity& capacity) : shape_(shape) {
    const size_t sequence = divide_up(capacity.context, kPageTokens);
    const size_t segment = std::min<size_t>(sequence, kSegmentPages);
    const size_t pages =
        std::clamp(kLeastSlabBytes / page_bytes(), segment, sequence * capacity.slots);
    counters_offset_ = rows_bytes(capacity.rows) + pages * page_bytes();
    bytes_ = counters_offset_ +
             Workspace::counters_for(most_slab_tiles(shape, capacity.rows)) * sizeof(int);
  }

  size_t bytes() const { return bytes_; }
  int slab_room(int rows) const {
    return int((counters_offset_ - rows_bytes(rows)) / page_bytes());
  }

  Workspace workspace(std::byte* memory, int rows) const {
    auto* queries = reinterpret_cast<half*>(memory);
    auto* sums = reinterpret_cast<float*>(queries + heads(rows) * shape_.head_size);
    return {.queries = queries,
            .sums = reinterpret_cast<float4*>(sums),
            .softmaxes = reinterpret_cast<Softmax*>(sums + heads(rows) * shape_.head_size),
            .staged = reinterpret_cast<half*>(memory + rows_bytes(rows)),
            .counters = reinterpret_cast<int*>(memory + counters_offset_),
            .octets = octets_of(shape_, rows)};
  }

 private:
  size_t heads(int rows) const { return size_t(round_up(rows, kOctetRows)) * shape_.query_heads; }
  size_t rows_bytes(int rows) const {
    const size_t head = shape_.head_size * (sizeof(half) + sizeof(float)) + sizeof(Softmax);
    return round_up<size_t>(heads(rows) * head, Swizzled::kAlignment);
  }
  size_t page_bytes() const {
    return size_t{2} * kPageTokens * shape_.kv_heads * shape_.head_size * sizeof(half);
  }

  AttentionShape shape_;
  size_t counters_offset_;
  size_t bytes_;
};

// What every layer uses in turn, by its size in bytes.
struct Scratch {
  std::map<size_t, DeviceArray<std::byte>> arenas;
};

class FlashAttention final : public attention::PromptRoute {
 public:
  FlashAttention(Context& context, const AttentionSpec& spec)
      : PromptRoute(context, spec, Routes::name(Route::kFlashAttention)),
        arena_(spec.shape, context.capacity()) {
    auto& arenas = context.shared<Scratch>().arenas;
    memory_ = arenas.try_emplace(arena_.bytes(), arena_.bytes()).first->second.data();
  }

 private:
  void attend(Context& context, const LayerView& layer, Operand& out) override {
    const AttentionShape& shape = layer.shape;
    const Prompts prompts = context.prompts();
    const int rows = prompts.first_row + prompts.rows;
    Job job{layer, arena_.workspace(memory_, rows), view_to_fill(out)};
    if (shape.head_size % OperandView::kGroup == 0) job.bytes = bytes_to_fill(job.out, prompts);
    attention::prepare_prompts(context, layer,
                               QueryStore{job.workspace, group_of(shape), shape.head_size});

    const int blocks = context.card().multiprocessors;
    SlabPlanner planner(shape, prompts.lanes, arena_.slab_room(rows), blocks);
    while (!planner.done()) {
      job.slab = planner.next();
      attention::visit_page(shape, [&]<class Page>(Page) {
        context.launch(stage_slab<Page>,
                       {dim3(job.slab.pages, shape.kv_heads), dim3(attention::kStagingThreads)},
                       job);
        context.launch(attend_to_slab<Page::kSize>,
                       {dim3(std::min(blocks, job.slab.units)), dim3(kBlockThreads),
                        int(sizeof(Shared<Page::kSize>))},
                       job);
      });
    }
  }

  Arena arena_;
  std::byte* memory_;
};

}  // namespace
}  // namespace flash

std::unique_ptr<Attention> make_flash_attention(Context& context, const AttentionSpec& spec) {
  return std::make_unique<flash::FlashAttention>(context, spec);
}

}  // namespace lockstep::cuda
