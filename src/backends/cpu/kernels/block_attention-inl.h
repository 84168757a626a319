// A block drafter's attention. A ring is a run of FP16 pages, and the block's own keys and values
// fill one more page for the time of a task.
#if defined(LOCKSTEP_CPU_BLOCK_ATTENTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_CPU_BLOCK_ATTENTION_INL_H
#undef LOCKSTEP_CPU_BLOCK_ATTENTION_INL_H
#else
#define LOCKSTEP_CPU_BLOCK_ATTENTION_INL_H
#endif

#include <algorithm>

#include "backends/cpu/kernels/attention-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

inline F16Page ring_page(const RingLayer& layer, int slot, int position, int kv_head) {
  const AttentionShape& shape = layer.spec.shape;
  const size_t page = (size_t(slot) * layer.tokens() + position % layer.tokens()) / kPageTokens;
  return {
      layer.rings.get() + (page * shape.kv_heads + kv_head) * shape.page_bytes() / shape.kv_heads,
      shape.head_size};
}

// `keys` is a row's  k || v.
inline void put_turned(const AttentionSpec& spec, const HeadTurner& turn, const float* keys,
                       int kv_head, const F16Page& page, int token) {
  const int size = spec.shape.head_size;
  float key[kMaxHeadSize];
  turn(keys + kv_head * size, spec.key_norm, key);
  page.put(token, key, keys + (spec.shape.kv_heads + kv_head) * size);
}

inline void store_context(const RingLayer& layer, int slot, int position, const float* keys) {
  const HeadTurner turn(layer.spec, position);
  for (int head = 0; head < layer.spec.shape.kv_heads; ++head) {
    put_turned(layer.spec, turn, keys, head, ring_page(layer, slot, position, head),
               position % kPageTokens);
  }
}

// Adds the page's first `tokens` keys, of which the first lies at position `start`.
inline void read_window(const RingLayer& layer, const F16Page& page, int start, int tokens,
                        std::span<RunningQuery> queries) {
  const int size = layer.spec.shape.head_size;
  read_keys(page, tokens, size, queries, [&](RunningQuery& query) {
    const int own = query.position - start;
    std::fill_n(query.weights, std::clamp(own - layer.window + 1, 0, kPageTokens), -kInfinity);
    query.weigh(std::min(tokens, own + (layer.causal ? 1 : layer.window)), size);
  });
}

inline void attend_block(const RingLayer& layer, const QueryBlock& block, const HostRows& in,
                         HostOperand& out) {
  const AttentionShape& shape = layer.spec.shape;
  const Lane& lane = *block.lane;
  const int size = shape.head_size;
  const int heads = shape.query_heads / shape.kv_heads;
  alignas(64) uint16_t own_values[2 * kPageTokens * kMaxHeadSize];
  std::fill_n(own_values, kStrip * size, 0);
  const F16Page own(reinterpret_cast<std::byte*>(own_values), size);
  RunningQuery storage[QueryBlock::kMaxCount];
  const std::span queries(storage, block.count);

  for (int i = 0; i < lane.rows; ++i) {
    const HeadTurner turn(layer.spec, lane.position + i);
    const float* row = in.row(lane.first_row + i);
    put_turned(layer.spec, turn, row + shape.output_width(), block.kv_head, own, i);
    const int end = std::min((i + 1) * heads, block.first + block.count);
    for (int index = std::max(i * heads, block.first); index < end; ++index) {
      RunningQuery& query = queries[index - block.first];
      query.row = lane.first_row + i;
      query.position = lane.position + i;
      query.head = block.kv_head * heads + index % heads;
      query.largest = -kInfinity;
      turn(row + query.head * size, layer.spec.query_norm, query.query);
      scale(query.query, size, 1 / std::sqrt(static_cast<float>(size)));
      std::fill_n(query.sums, size, 0.0F);
      std::ranges::fill(query.totals, 0.0F);
    }
  }

  // Every query sees its own key, so the largest score is finite from here on. The ring is a page
  // longer than the window, so all of the first page belongs to this sequence.
  read_window(layer, own, lane.position, lane.rows, queries);
  const int oldest = std::max(lane.position - layer.window + 1, 0);
  for (int start = oldest - oldest % kPageTokens; start < lane.position; start += kPageTokens) {
    read_window(layer, ring_page(layer, lane.slot, start, block.kv_head), start,
                std::min(kPageTokens, lane.position - start), queries);
  }
  for (const RunningQuery& query : queries) finish_query(shape, query, in, out);
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
