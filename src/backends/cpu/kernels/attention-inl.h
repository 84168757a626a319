// Attention with a running softmax that advances a page at a time. Pages lie on an absolute grid,
// and a key beyond a query's position adds an exact zero, so a query's sums have one order.
#if defined(LOCKSTEP_CPU_ATTENTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_CPU_ATTENTION_INL_H
#undef LOCKSTEP_CPU_ATTENTION_INL_H
#else
#define LOCKSTEP_CPU_ATTENTION_INL_H
#endif

#include <algorithm>

#include "backends/cpu/kernels/indexer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

template <class Function>
Function for_format(const AttentionLayer& layer, Function f16, Function q8, Function k3v8) {
  const KvFormat format = layer.spec.shape.format;
  return format == KvFormat::kF16 ? f16 : format == KvFormat::kQ8 ? q8 : k3v8;
}

template <class Page>
void lay_accepted(const AttentionLayer& layer, const Lane& lane) {
  const int root = lane.position - 1 - std::popcount(lane.accepted);
  for (int start = root - root % kPageTokens; start < lane.position; start += kPageTokens) {
    for (int head = 0; head < layer.spec.shape.kv_heads; ++head) {
      lay_path(log_of<Page>(layer, lane, head), lane.accepted, root,
               page_at<Page>(layer, lane, start, head), start);
    }
  }
}

inline void cache_accepted(const AttentionLayer& layer, const Lane& lane) {
  for_format(layer, lay_accepted<F16Page>, lay_accepted<Q8Page>, lay_accepted<K3V8Page>)(layer,
                                                                                         lane);
  if (layer.spec.shape.indexer.heads > 0) index_accepted(layer, lane);
}

// `row` counts in the lane.
template <class Page>
void put_head(const AttentionLayer& layer, const Lane& lane, int row, int head, const float* key,
              const float* value) {
  if (row < lane.tree.trunk(lane.rows)) {
    const int position = lane.position + row;
    page_at<Page>(layer, lane, position, head).put(position % kPageTokens, key, value);
  } else {
    log_of<Page>(layer, lane, head).put(row, key, value);
  }
}

inline void cache_row(const AttentionLayer& layer, const Lane& lane, int row, const HostRows& in,
                      HostOperand* out) {
  const AttentionShape& shape = layer.spec.shape;
  const int size = shape.head_size;
  const HeadTurner turn(layer.spec, lane.position_of(row - lane.first_row));
  for (int head = 0; out != nullptr && head < shape.query_heads; ++head) {
    float* query = out->floats().row(row) + head * size;
    turn(in.row(row) + head * shape.query_stride(), layer.spec.query_norm, query);
    scale(query, size, 1 / std::sqrt(static_cast<float>(size)));
  }
  const auto put = for_format(layer, put_head<F16Page>, put_head<Q8Page>, put_head<K3V8Page>);
  const float* keys = in.row(row) + shape.query_heads * shape.query_stride();
  for (int head = 0; head < shape.kv_heads; ++head) {
    float key[kMaxHeadSize];
    turn(keys + head * size, layer.spec.key_norm, key);
    put(layer, lane, row - lane.first_row, head, key, keys + (shape.kv_heads + head) * size);
  }
  if (shape.indexer.heads > 0) index_row(layer, lane, row - lane.first_row, in);
}

// What a query has gathered from the pages so far, relative to its largest score.
struct alignas(64) RunningQuery {
  // Turns the scores of the first `visible` keys into weights, and the others into zeros.
  void weigh(int visible, int size) {
    if (visible < kPageTokens)
      std::fill(weights + std::max(visible, 0), weights + kPageTokens, -kInfinity);
    Floats tops = splat(largest);
    for (int i = 0; i < kPageTokens; i += kLanes) tops = hn::Max(tops, load(weights + i));
    if (const float top = max_of(tops); top > largest) {
      const float factor = std::exp(largest - top);
      scale(sums, size, factor);
      scale(totals, kLanes, factor);
      largest = top;
    }
    Floats total = load(totals);
    for (int i = 0; i < kPageTokens; i += kLanes) {
      const Floats weight = exponential(hn::Sub(load(weights + i), splat(largest)));
      store(weight, weights + i);
      total = hn::Add(total, weight);
    }
    store(total, totals);
  }

  float weights[kPageTokens];
  float query[kMaxHeadSize];
  float sums[kMaxHeadSize];
  float totals[kLanes];
  float largest;
  int row;
  int head;
  int position;  // of the last key that it meets, unless a window says otherwise
};

// Reads a page's first `tokens` keys. weigh(query) turns a query's scores into weights.
template <class Page, class Weigh>
void read_keys(const Page& page, int tokens, int size, std::span<RunningQuery> queries,
               const Weigh& weigh) {
  constexpr size_t kPitch = sizeof(RunningQuery) / sizeof(float);
  const int count = static_cast<int>(queries.size());
  RunningQuery& first = queries.front();
  for (RunningQuery& query : queries) std::ranges::fill(query.weights, 0.0F);
  for (int token = 0; token < tokens; token += kStrip) {
    page.add_scores({first.query, kPitch, first.weights + token, kPitch, size}, token, count);
  }
  for (RunningQuery& query : queries) weigh(query);
  for (int i = 0; i < size; i += kStrip) {
    page.add_values({first.weights, kPitch, first.sums + i, kPitch, tokens}, i, count);
  }
}

// Reads the page that begins at position `start`, as far as `end`.
template <class Page>
void read_page(const Page& page, int start, int end, int size, std::span<RunningQuery> queries) {
  read_keys(page, std::min(kPageTokens, end - start), size, queries,
            [&](RunningQuery& query) { query.weigh(query.position + 1 - start, size); });
}

// The queries of one row off the trunk read copies of the pages from `start` on, with its path.
template <class Page>
void read_branch(const AttentionLayer& layer, const QueryBlock& block, int start,
                 std::span<RunningQuery> queries) {
  const Lane& lane = *block.lane;
  const int size = layer.spec.shape.head_size;
  const int end = queries.front().position + 1;
  const RowSet path = lane.tree.path(queries.front().row - lane.first_row);
  alignas(64) std::byte copy[kMaxHeadBytes];
  const Page page(copy, size);
  for (; start < end; start += kPageTokens) {
    std::ranges::copy(bytes_at(layer, lane, start, block.kv_head), copy);
    lay_path(log_of<Page>(layer, lane, block.kv_head), path, lane.position, page, start);
    read_page(page, start, end, size, queries);
  }
}

template <class Page>
void read_pages(const AttentionLayer& layer, const QueryBlock& block,
                std::span<RunningQuery> queries) {
  const Lane& lane = *block.lane;
  const auto read = [&](int start, int end, std::span<RunningQuery> readers) {
    for (; start < end; start += kPageTokens) {
      read_page(page_at<Page>(layer, lane, start, block.kv_head), start, end,
                layer.spec.shape.head_size, readers);
    }
  };
  // Takes the queries of the rows before `row` from the front.
  const auto take_before = [&](int row) {
    const auto end = std::ranges::lower_bound(queries, row, {}, &RunningQuery::row);
    const std::span taken(queries.begin(), end);
    queries = queries.subspan(taken.size());
    return taken;
  };
  const int shared = (lane.position + 1) / kPageTokens * kPageTokens;
  read(0, shared, queries);
  const auto trunk = take_before(lane.first_row + lane.tree.trunk(lane.rows));
  if (!trunk.empty()) read(shared, trunk.back().position + 1, trunk);
  while (!queries.empty()) {
    read_branch<Page>(layer, block, shared, take_before(queries.front().row + 1));
  }
}

// The queries of one row read pages that are gathered from the blocks that it sees. If it drops
// none, those are the sequence's own pages, and the bits are those of read_pages().
template <class Page>
void read_picks(const AttentionLayer& layer, const QueryBlock& block, const HostRows& in,
                std::span<RunningQuery> queries) {
  const Lane& lane = *block.lane;
  const int size = layer.spec.shape.head_size;
  const int row = queries.front().row - lane.first_row;
  const Sight sight(layer.spec.shape.indexer, queries.front().position);
  int picks[IndexerShape::kMaxBlocks];
  if (sight.drops()) pick_blocks(layer, lane, row, in, picks);
  const RowSet path = logged_path(lane, row);
  alignas(64) std::byte copy[kMaxHeadBytes] = {};
  const Page page(copy, size);
  for (int first = 0; first < sight.keys; first += kPageTokens) {
    const int tokens = std::min(kPageTokens, sight.keys - first);
    for (int token = 0; token < tokens; token += kIndexBlock) {
      const int start = sight.position_of(first + token, picks);
      page.template copy<kIndexBlock>(token, page_at<Page>(layer, lane, start, block.kv_head),
                                      start % kPageTokens);
      for_each_logged(path, lane.position, [&](int logged, int position) {
        if (position / kIndexBlock != start / kIndexBlock) return;
        page.copy(token + position - start, log_of<Page>(layer, lane, block.kv_head), logged);
      });
    }
    read_keys(page, tokens, size, queries, [&](RunningQuery& query) { query.weigh(tokens, size); });
  }
}

inline void finish_query(const AttentionShape& shape, const RunningQuery& query, const HostRows& in,
                         HostOperand& out) {
  const int size = shape.head_size;
  const float* gates = in.row(query.row) + query.head * shape.query_stride() + size;
  float* values = out.floats().row(query.row) + query.head * size;
  const Floats factor = splat(1 / sum_of(load(query.totals)));
  for (int i = 0; i < size; i += kLanes) {
    // Adding zero drops the sign of a zero, which a masked key can change.
    const Floats mean = hn::MulAdd(load(query.sums + i), factor, hn::Zero(kF32));
    store(shape.gated ? gated(mean, load(gates + i)) : mean, values + i);
  }
  quantize(out, query.row, query.head * size / kGroup, size / kGroup);
}

inline void attend(const AttentionLayer& layer, const QueryBlock& block, const HostRows& in,
                   HostOperand& out) {
  const AttentionShape& shape = layer.spec.shape;
  const int heads = shape.query_heads / shape.kv_heads;
  const bool causal = shape.causal || block.lane->replying;
  RunningQuery storage[QueryBlock::kMaxCount];
  const std::span queries(storage, block.count);
  for (int index = block.first; RunningQuery & query : queries) {
    query.row = block.lane->first_row + index / heads;
    query.position = block.lane->position_of(causal ? index / heads : block.lane->rows - 1);
    query.head = block.kv_head * heads + index % heads;
    query.largest = -kInfinity;
    std::copy_n(out.floats().row(query.row) + query.head * shape.head_size, shape.head_size,
                query.query);
    std::fill_n(query.sums, shape.head_size, 0.0F);
    std::ranges::fill(query.totals, 0.0F);
    ++index;
  }
  const auto drops = [&](const RunningQuery& query) {
    return Sight(shape.indexer, query.position).drops();
  };
  if (shape.indexer.heads > 0 && std::ranges::any_of(queries, drops)) {
    const auto read =
        for_format(layer, read_picks<F16Page>, read_picks<Q8Page>, read_picks<K3V8Page>);
    for (auto first = queries.begin(); first != queries.end();) {
      const auto end = std::ranges::upper_bound(queries, first->row, {}, &RunningQuery::row);
      read(layer, block, in, {first, end});
      first = end;
    }
  } else {
    const auto read =
        for_format(layer, read_pages<F16Page>, read_pages<Q8Page>, read_pages<K3V8Page>);
    read(layer, block, queries);
  }
  for (const RunningQuery& query : queries) finish_query(shape, query, in, out);
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
