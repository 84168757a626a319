// The first pass of any route for prompts: their rows go into the cache, and their queries to FP16.
#pragma once

#include "backends/cuda/attention/head.cuh"
#include "backends/cuda/overlap.cuh"

namespace lockstep::cuda::attention {

inline constexpr int kPreparedRows = 4;  // by a block

// L2 never holds stale data, so this need not wait for the projection.
template <class Page>
__device__ void prefetch_head(const float* head) {
  prefetch_page(reinterpret_cast<const std::byte*>(head), Page::kSize * sizeof(float));
}

// A warp prepares the queries of one KV head, which share their weights of rotation.
template <class Page, class Store>
__device__ void prepare_queries(const LayerView& layer, int row, int kv_head, const Store& store) {
  __shared__ uint4 pieces[kPreparedRows][Page::kSize / 8];
  const int group = layer.shape.query_heads / layer.shape.kv_heads;
  for (int member = 0; member < group; ++member) {
    prefetch_head<Page>(layer.query(row, kv_head * group + member));
  }
  const HeadTransformer<Page::kGroups> transformer(layer.query_transform,
                                                   layer.step.rows[row].position);
  await_previous_kernel();
#pragma unroll 1
  for (int member = 0; member < group; ++member) {
    store_query(transformer, transformer.load(layer.query(row, kv_head * group + member)),
                reinterpret_cast<half*>(pieces[warp_index()]));
    __syncwarp();
    if (lane_index() < Page::kSize / 8) {
      store(row, kv_head, member, 8 * lane_index(), pieces[warp_index()][lane_index()]);
    }
    __syncwarp();
  }
}

template <class Page>
__device__ void cache_row(const LayerView& layer, int index, int kv_head) {
  prefetch_head<Page>(layer.key(index, kv_head));
  prefetch_head<Page>(layer.value(index, kv_head));
  const DeviceRow row = layer.step.rows[index];
  const Place place = layer.cached(row.first_page, row.position, kv_head);
  const CacheWriter<Page> key(layer, index, row.position, place, kv_head, false);
  const CacheWriter<Page> value(layer, index, row.position, place, kv_head, true);
  await_previous_kernel();
  const auto key_input = key.load();
  const auto value_input = value.load();
  key.store(key_input);
  value.store(value_input);
}

// Blocks: the cache and then the queries of each KV head, rows. A warp has a row.
template <class Page, class Store>
__global__ void __launch_bounds__(kPreparedRows* kWarpSize)
    prepare_prompt_rows(LayerView layer, int first_row, int end_row, Store store) {
#if __CUDA_ARCH__ >= 800
  allow_next_kernel();
  const int row = first_row + blockIdx.y * kPreparedRows + warp_index();
  const int kv_head = blockIdx.x / 2;
  if (row >= end_row) return await_previous_kernel();
  if (blockIdx.x % 2 == 0) return cache_row<Page>(layer, row, kv_head);
  prepare_queries<Page>(layer, row, kv_head, store);
#endif
}

// store(row, kv_head, member, index, eight) gets eight halves from `index` on, of the query head
// that is `member` of its KV head's group. Rows count in the step. Scores with these queries are in
// powers of two, and need no other factor.
template <class Store>
void prepare_prompts(Context& context, const LayerView& layer, const Store& store) {
  const Prompts prompts = context.prompts();
  const Grid grid{dim3(2 * layer.shape.kv_heads, divide_up(prompts.rows, kPreparedRows)),
                  dim3(kPreparedRows * kWarpSize)};
  visit_page(layer.shape, [&]<class Page>(Page) {
    context.launch(prepare_prompt_rows<Page, Store>, grid, layer, prompts.first_row,
                   prompts.first_row + prompts.rows, store);
  });
}

}  // namespace lockstep::cuda::attention
