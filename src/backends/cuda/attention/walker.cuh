// One block of the split route: a team of query heads, for a tile of rows, over some
// segments. Keys and values go from memory straight to registers, and are the A operands. The
// tile's queries, row by row and head by head, are the columns, in panels of an MMA's eight. A
// visit to a page takes three stages:
//
//   score        each warp scores 16 of the keys, for every panel
//   weigh        warp p turns panel p's scores into weights, under the segment's running softmax
//   accumulate   each warp adds a quarter of every value to its sums, for every panel
//
// Columns never meet in the arithmetic, so their bits do not depend on the tile.
#pragma once

#include "backends/cuda/attention/head.cuh"
#include "backends/cuda/attention/work.cuh"
#include "backends/cuda/overlap.cuh"

namespace lockstep::cuda::attention {

inline constexpr int kPanelColumns = 8;
inline constexpr int kTilePanels = 3;  // four rows of six heads, with no idle column
inline constexpr int kWalkerThreads = kWarps * kWarpSize;

enum class Lanes {
  kSingleRows,  // the walker itself prepares the row and puts it in the cache, and folds nothing.
                // It has one panel, which must hold a KV head's queries
  kChains,      // prompts too
  kTrees,       // anything
};

template <class Page, Lanes kLanes>
class Walker {
  static constexpr bool kTiled = kLanes != Lanes::kSingleRows;
  static constexpr bool kTrees = kLanes == Lanes::kTrees;
  static constexpr int kPanels = kTiled ? kTilePanels : 1;
  static constexpr int kColumns = kPanels * kPanelColumns;
  static constexpr int kBands = Values<Page>::kBands;
  static_assert(kPanels <= kWarps);

 public:
  // The padding keeps accesses free of bank conflicts.
  struct Shared {
    alignas(16) half queries[kColumns][Page::kSize + 32];
    alignas(16) float scores[kPanels][kPanelColumns][kPageTokens + 4];
    uint4 weights[kPanels][2][kWarpSize];             // B operands, for each run of 32 tokens
    alignas(8) float decays[kPanels][kPanelColumns];  // of the sums so far, for a new top score
    float2 blends[kPanels][kPanelColumns];            // of the segments before, and this one
    int partials[kColumns];  // the index of each column's first, or -1 for a spare column
    float earlier[kPanels][kBands][4][kTiled ? kWalkerThreads : 1];  // each thread's own
  };

  __device__ Walker(const LayerView& layer, const Partials& partials, const Work& work,
                    const Teams& teams, int team, Shared& shared)
      : layer_(layer),
        partials_(partials),
        work_(work),
        shared_(shared),
        team_(team),
        kv_head_(kTiled ? team / teams.per_kv_head : team),
        heads_(teams.heads),
        teams_per_kv_head_(kTiled ? teams.per_kv_head : 1) {}

  // L2 is filled two pages ahead. Keys and values take turns in the registers.
  __device__ void run(const half* queries) {
    Cursor now = Cursor::at(work_.first_segment, work_);
    Cursor next = now.next(work_);
    const std::byte* page = page_at(now);
    if (warp_index() == kWarps - 1) {
      prefetch(page);
      prefetch(page_at(next));
    }
    const DeviceLane& lane = layer_.step.lanes[work_.lane];
    Branches branches(lane, work_);
    std::byte* log = kTrees ? layer_.log(lane.slot, kv_head_) : nullptr;
    place_columns(lane);
    Keys<Page> keys;
    if constexpr (kTiled) {
      await_previous_kernel();
      keys.load(page);
      fetch_queries(queries);
      __syncthreads();
    } else {
      prepare_row();
      __syncthreads();
      keys.load(page);
    }

    while (now.valid()) {
      const Cursor later = next.next(work_);
      const Visit visit =
          kTrees ? branches.next_visit(now.page, work_) : Visit{work_.last_position};
      const bool ends_segment = visit.ends_page && now.ends_segment();
      const auto lay_path = [&](auto& registers) {
        branches.for_each_logged(visit, now.page,
                                 [&](int token, int row) { registers.lay(token, {log, row}); });
      };
      if constexpr (kTrees) lay_path(keys);
      score(keys);
      Values<Page> values;
      values.load(page);
      if (visit.ends_page && next.valid()) page = page_at(next);
      __syncthreads();
      if (warp_index() < kPanels) {
        weigh(now, visit);
        if (ends_segment) end_softmax(now);
      }
      if (warp_index() == kWarps - 1 && visit.ends_page) prefetch(page_at(later));
      __syncthreads();
      if constexpr (kTrees) lay_path(values);
      const int tokens = visit.last_position + 1 - now.page * kPageTokens;
      if (tokens < kPageTokens) values.keep_first(tokens);
      accumulate(values);
      // After the last page this load is idle, but without a branch it can start among the MMAs.
      keys.load(page);
      if (ends_segment) end_segment(now);
      if (visit.ends_page) {
        now = next;
        next = later;
      }
    }
  }

 private:
  using Transformer = HeadTransformer<Page::kGroups>;

  __device__ static int quad() { return lane_index() / 4; }
  __device__ static int in_quad() { return lane_index() % 4; }
  __device__ static int own_panel() { return kTiled ? warp_index() : 0; }
  __device__ bool folds() const { return kTiled && work_.first_segment == 0; }
  // Spare columns repeat the tile's last row.
  __device__ int row_of(int column) const {
    return kTiled ? min(column / heads_, work_.rows - 1) : 0;
  }
  __device__ int group() const {
    return kTiled ? layer_.shape.query_heads / layer_.shape.kv_heads : heads_;
  }
  // Among those of the KV head. It lies past them in the spare columns of a short team.
  __device__ int member_of(int column) const {
    return (team_ - kv_head_ * teams_per_kv_head_) * heads_ + column % heads_;
  }
  __device__ int head_of(int column) const {
    return kv_head_ * group() + min(member_of(column), group() - 1);
  }

  __device__ const std::byte* page_at(const Cursor& cursor) const {
    return cursor.valid() ? layer_.page(work_.first_page + cursor.page, kv_head_) : nullptr;
  }
  __device__ void prefetch(const std::byte* page) const {
    if (page != nullptr) prefetch_page(page, layer_.head_bytes);
  }

  __device__ void place_columns(const DeviceLane& lane) {
    if (const int column = threadIdx.x; column < kColumns) {
      const int slot = kTiled ? work_.slots.first + row_of(column) * work_.row_slots
                              : work_.first_row * partials_.segments;
      const bool used = column < work_.rows * heads_ && member_of(column) < group();
      shared_.partials[column] = used ? slot * partials_.heads + head_of(column) : -1;
    }
    const int row = work_.first_row + row_of(own_panel() * kPanelColumns + quad());
    own_horizon_ = kTiled ? horizon(layer_.step, row, layer_.shape.causal) : work_.last_position;
    own_row_ = RowSet{1} << (row - lane.first_row) % kMaxTreeRows;
  }

  // Also tells the next kernel where the rows' partials lie.
  __device__ void fetch_queries(const half* queries) {
    constexpr int kPieces = Page::kSize / 8;
    constexpr int kRounds = divide_up(kColumns * kPieces, kWalkerThreads);
    uint4 pieces[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int index = round * kWalkerThreads + threadIdx.x;
      const int column = index / kPieces;
      const size_t query = (work_.first_row + row_of(column)) * partials_.heads + head_of(column);
      pieces[round] = reinterpret_cast<const uint4*>(queries)[query * kPieces + index % kPieces];
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int index = round * kWalkerThreads + threadIdx.x;
      if (index >= kColumns * kPieces) break;
      reinterpret_cast<uint4*>(shared_.queries[index / kPieces])[index % kPieces] = pieces[round];
    }
    if (const int row = threadIdx.x; folds() && team_ == 0 && row < work_.rows) {
      partials_.rows[work_.first_row + row] = {work_.slots.first + row * work_.row_slots,
                                               work_.slots.folded};
    }
  }

  // Waits for the previous kernel. Spare columns repeat the last head.
  __device__ void prepare_row() {
    const int position = work_.last_position;
    const Transformer transformer(for_page<Page>(layer_.query_transform), position);
    const auto load_query = [&](int column) {
      const int head = kv_head_ * heads_ + min(column, heads_ - 1);
      return transformer.load(layer_.query(work_.first_row, head));
    };
    const bool has_last_page = (work_.end_segment - 1) % work_.stride == work_.first_segment;
    const bool writes = has_last_page && warp_index() >= kWarps - 2;
    const CacheWriter<Page> writer(layer_, work_.first_row, position,
                                   layer_.cached(work_.first_page, position, kv_head_), kv_head_,
                                   warp_index() % 2 == 1);
    await_previous_kernel();
    const auto to_cache = writer.load();
    const auto first = load_query(warp_index());
    const auto second = load_query(warp_index() + kWarps);
    if (writes) writer.store(to_cache);
    store_query(transformer, first, shared_.queries[warp_index()]);
    store_query(transformer, second, shared_.queries[warp_index() + kWarps]);
  }

  __device__ void score(const Keys<Page>& keys) {
    float scores[kPanels][4] = {};
#pragma unroll
    for (int group = 0; group < Page::kGroups; ++group) {
      const float2 scale = keys.scale(group);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const half* query =
            &shared_.queries[panel * kPanelColumns + quad()][group * kKvGroup + in_quad() * 8];
        float dots[4] = {};
        multiply(dots, keys.strips[group], *reinterpret_cast<const uint4*>(query));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          scores[panel][i] = __fmaf_rn(dots[i], i < 2 ? scale.x : scale.y, scores[panel][i]);
        }
      }
    }
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = warp_index() * 16 + i / 2 * 8 + quad();
        shared_.scores[panel][2 * in_quad() + i % 2][token] = scores[panel][i];
      }
    }
  }

  // Lane 4g + t has column g, and tokens 8t to 8t + 7 of each run: the B operand that it will hold.
  __device__ void weigh(const Cursor& now, const Visit& visit) {
    const int panel = own_panel();
    const int visible = (visit.skipped & own_row_) != 0
                            ? 0
                            : own_horizon_ + 1 - now.page * kPageTokens - in_quad() * 8;
    float scores[2][8];
    float tops[2] = {segment_.top, segment_.top};
#pragma unroll
    for (int run = 0; run < 2; ++run) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float score = shared_.scores[panel][quad()][run * 32 + in_quad() * 8 + i];
        scores[run][i] = run * 32 + i < visible ? score : -INFINITY;
        tops[run] = fmaxf(tops[run], scores[run][i]);
      }
    }
    float top = fmaxf(tops[0], tops[1]);
    top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, 1));
    top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, 2));
    // A column of a tile may have seen no key of this segment yet.
    const float base = kTiled && top == -INFINITY ? 0 : top;

    float total = 0;
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float even = power_of_two(scores[run][2 * i] - base);
        const float odd = power_of_two(scores[run][2 * i + 1] - base);
        pairs[i] = as_bits(__floats2half2_rn(even, odd));
        total += even + odd;
      }
      shared_.weights[panel][run][lane_index()] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
    total += __shfl_xor_sync(kWholeWarp, total, 1);
    total += __shfl_xor_sync(kWholeWarp, total, 2);

    const float decay = power_of_two(segment_.top - base);
    if (in_quad() == 0) shared_.decays[panel][quad()] = decay;
    segment_ = {top, __fmaf_rn(segment_.total, decay, total)};
  }

  __device__ void end_softmax(const Cursor& now) {
    if (folds()) {
      const float2 weights = earlier_.fold(segment_);
      if (in_quad() == 0) shared_.blends[own_panel()][quad()] = weights;
    }
    const int index = partial_index(now, own_panel() * kPanelColumns + quad());
    if (index >= 0 && in_quad() == 0) partials_.softmaxes[index] = folds() ? earlier_ : segment_;
    segment_ = {};
  }

  __device__ void accumulate(const Values<Page>& values) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          sums_[panel][band][i] *= shared_.decays[panel][2 * in_quad() + i % 2];
        }
      }
    }
#pragma unroll
    for (int run = 0; run < 2; ++run) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          multiply(sums_[panel][band], values.strips[band][run],
                   values.scaled(shared_.weights[panel][run][lane_index()], band, run));
        }
      }
    }
  }

  // Sums i and i + 2 of a band are its indices 2g and 2g + 1, for column 2t + i.
  __device__ void end_segment(const Cursor& now) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (folds()) fold_sums(now, panel);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int index = partial_index(now, panel * kPanelColumns + 2 * in_quad() + i);
        float* out = partials_.sums + ptrdiff_t{index} * Page::kSize + warp_index() * kBands * 16 +
                     2 * quad();
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          float(&sums)[4] = sums_[panel][band];
          if (index >= 0) *reinterpret_cast<float2*>(out + band * 16) = {sums[i], sums[i + 2]};
          sums[i] = sums[i + 2] = 0;
        }
      }
    }
  }

  __device__ void fold_sums(const Cursor& now, int panel) {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& earlier = shared_.earlier[panel][band][i][threadIdx.x];
        earlier = sums_[panel][band][i] =
            blend(now.segment == 0 ? 0 : earlier, sums_[panel][band][i],
                  shared_.blends[panel][2 * in_quad() + i % 2]);
      }
    }
  }

  // Of the segment that ends here, or -1 if there is nothing to report.
  __device__ int partial_index(const Cursor& now, int column) const {
    const int first = shared_.partials[column];
    if (first < 0 || (folds() && now.segment + 1 < work_.end_segment)) return -1;
    return first + (kTiled ? work_.slots.offset_of(now.segment) : now.segment) * partials_.heads;
  }

  const LayerView& layer_;
  const Partials& partials_;
  const Work& work_;
  Shared& shared_;
  int team_;
  int kv_head_;
  int heads_;  // of a team
  int teams_per_kv_head_;
  // Of the column that this thread weighs.
  int own_horizon_;
  RowSet own_row_;
  Softmax segment_;
  Softmax earlier_;  // the segments that are folded so far
  float sums_[kPanels][kBands][4] = {};
};

}  // namespace lockstep::cuda::attention
