// The indexer of attention: its part of the pages, and the blocks that it picks for a row.
#if defined(LOCKSTEP_CPU_INDEXER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_CPU_INDEXER_INL_H
#undef LOCKSTEP_CPU_INDEXER_INL_H
#else
#define LOCKSTEP_CPU_INDEXER_INL_H
#endif

#include <algorithm>

#include "backends/cpu/kernels/head_turner-inl.h"
#include "ops/indexer.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

// The end of a page: c as [token][dimension], then B as [dimension][block]. In a slot's log, token
// and block i are those of row i.
class IndexPage {
 public:
  IndexPage(const AttentionLayer& layer, const Lane& lane, int position)
      : IndexPage(layer.spec.shape, layer.pages.get(), lane.pages[position / kPageTokens]) {}
  static IndexPage log(const AttentionLayer& layer, const Lane& lane) {
    return {layer.spec.shape, layer.logs.get(), lane.slot};
  }

  uint16_t* raw(int token) const { return data_ + token * size_; }
  uint16_t& pooled(int block, int dimension) const {
    return raw(kPageTokens)[dimension * kPageBlocks + block];
  }

  // Zeros must fill the queries to a multiple of kHeadsTogether.
  static constexpr int kHeadsTogether = 4;
  void score(const float (*queries)[kMaxHeadSize], int heads, float* scores) const {
    for (int block = 0; block < kPageBlocks; block += kLanes) {
      Floats total = hn::Zero(kF32);
      for (int head = 0; head < heads; head += kHeadsTogether) {
        Floats dots[kHeadsTogether];
        for (Floats& dot : dots) dot = hn::Zero(kF32);
        for (int i = 0; i < size_; ++i) {
          const Floats keys = load_f16(&pooled(block, i));
          LOCKSTEP_UNROLL
          for (int h = 0; h < kHeadsTogether; ++h) {
            dots[h] = hn::MulAdd(splat(queries[head + h][i]), keys, dots[h]);
          }
        }
        // Unlike Max, this takes NaN to zero on every processor, so scores can be ordered.
        for (const Floats& dot : dots) {
          total = hn::Add(total, hn::IfThenElseZero(hn::Gt(dot, hn::Zero(kF32)), dot));
        }
      }
      store(total, scores + block);
    }
  }

 private:
  IndexPage(const AttentionShape& shape, std::byte* pages, int page)
      : size_(shape.indexer.head_size),
        data_(reinterpret_cast<uint16_t*>(pages + (page + 1) * shape.page_bytes() -
                                          shape.indexer.page_bytes())) {}

  int size_;
  uint16_t* data_;
};

// Head `indexer.heads` is c.
inline const float* index_head(const AttentionShape& shape, const float* row, int head) {
  return row + shape.input_width() - shape.indexer.input_width() + head * shape.indexer.head_size;
}

inline void index_accepted(const AttentionLayer& layer, const Lane& lane) {
  const int size = layer.spec.shape.indexer.head_size;
  const IndexPage log = IndexPage::log(layer, lane);
  const int root = lane.position - 1 - std::popcount(lane.accepted);
  for_each_logged(lane.accepted, root, [&](int row, int position) {
    const IndexPage page(layer, lane, position);
    const int token = position % kPageTokens;
    std::copy_n(log.raw(row), size, page.raw(token));
    for (int i = 0; ends_block(position) && i < size; ++i) {
      page.pooled(token / kIndexBlock, i) = log.pooled(row, i);
    }
  });
}

// Keeps a row's c, and the B of a block that it ends. `row` counts in the lane.
inline void index_row(const AttentionLayer& layer, const Lane& lane, int row, const HostRows& in) {
  const AttentionShape& shape = layer.spec.shape;
  const int size = shape.indexer.head_size;
  const int position = lane.position_of(row);
  const bool logged = row >= lane.tree.trunk(lane.rows);
  const IndexPage page(layer, lane, position);
  const IndexPage to = logged ? IndexPage::log(layer, lane) : page;
  const auto given = [&](int of, int i) {
    return clamped_f16(index_head(shape, in.row(lane.first_row + of), shape.indexer.heads)[i]);
  };
  const int token = position % kPageTokens;
  for (int i = 0; i < size; ++i) to.raw(logged ? row : token)[i] = given(row, i);
  if (!ends_block(position)) return;

  // Other threads are storing this step's rows, so those come from the input.
  float mean[kMaxHeadSize] = {};
  for (int back = 0, of = row; back < kIndexBlock; ++back) {
    for (int i = 0; i < size; ++i) {
      mean[i] += f16_to_float(of >= 0 ? given(of, i) : page.raw(token - back)[i]) / kIndexBlock;
    }
    of = logged && of > 0 ? lane.tree.parent(of) : of - 1;
  }
  float key[kMaxHeadSize];
  const HeadTurner turn(layer.spec, position + 1 - kIndexBlock, size, false);
  turn(mean, layer.spec.index_key_norm, key);
  for (int i = 0; i < size; ++i) {
    to.pooled(logged ? row : token / kIndexBlock, i) = clamped_f16(key[i]);
  }
}

// Fills `picks` in ascending order, for a row that drops blocks. `row` counts in the lane.
inline void pick_blocks(const AttentionLayer& layer, const Lane& lane, int row, const HostRows& in,
                        int* picks) {
  const AttentionShape& shape = layer.spec.shape;
  const IndexerShape& indexer = shape.indexer;
  const HeadTurner turn(layer.spec, lane.position_of(row), indexer.head_size, false);
  float queries[IndexerShape::kMaxHeads][kMaxHeadSize] = {};
  for (int head = 0; head < indexer.heads; ++head) {
    turn(index_head(shape, in.row(lane.first_row + row), head), layer.spec.index_query_norm,
         queries[head]);
  }

  // A heap of the best so far, with the worst of them on top.
  std::pair<float, int> best[IndexerShape::kMaxBlocks];
  int count = 0;
  const auto offer = [&](float score, int block) {
    if (count == indexer.blocks) {
      if (-score >= best[0].first) return;
      std::pop_heap(best, best + count--);
    }
    best[count++] = {-score, block};
    std::push_heap(best, best + count);
  };

  const RowSet path = logged_path(lane, row);
  int in_pages = lane.position_of(row) + 1;
  for_each_logged(path, lane.position, [&](int, int) { --in_pages; });
  float scores[kPageBlocks];
  for (int block = 0; block < in_pages / kIndexBlock; ++block) {
    if (block % kPageBlocks == 0) {
      IndexPage(layer, lane, block * kIndexBlock).score(queries, indexer.heads, scores);
    }
    offer(scores[block % kPageBlocks], block);
  }
  if (path != 0) IndexPage::log(layer, lane).score(queries, indexer.heads, scores);
  for_each_logged(path, lane.position, [&](int logged, int position) {
    if (ends_block(position)) offer(scores[logged], position / kIndexBlock);
  });
  for (int i = 0; i < count; ++i) picks[i] = best[i].second;
  std::sort(picks, picks + count);
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
