// One block of the split route: the query heads of one KV head, for a tile of rows, over some
// segments. Keys and values go from memory straight to registers, and are the A operands; the
// eight columns of an MMA are the query heads. A page takes three stages:
//
//   score        each warp scores 16 of the keys, for every row
//   weigh        warp r turns row r's scores into weights, under the segment's running softmax
//   accumulate   each warp adds a quarter of every value to its sums, for every row
//
// Rows never meet in the arithmetic, so their bits do not depend on the tile.
#pragma once

#include "backends/cuda/attention/head.cuh"
#include "backends/cuda/attention/work.cuh"
#include "backends/cuda/overlap.cuh"

namespace lockstep::cuda::attention {

inline constexpr int kPackedHeads = 8;
inline constexpr int kWalkerThreads = kWarps * kWarpSize;

// With one row to a tile every lane must have one row, which the walker itself puts in the cache,
// and the partials must not be folded.
template <class Page, int kRows>
class Walker {
  static_assert(kRows == 1 || kRows == kWarps);
  static constexpr int kBands = Values<Page>::kBands;
  static constexpr bool kMayFold = kRows > 1;

 public:
  // The padding keeps accesses free of bank conflicts.
  struct Shared {
    alignas(16) half queries[kRows][kPackedHeads][Page::kSize + 32];
    alignas(16) float scores[kRows][kPackedHeads][kPageTokens + 4];
    uint4 weights[kRows][2][kWarpSize];            // B operands, for each run of 32 tokens
    alignas(8) float decays[kRows][kPackedHeads];  // of the sums so far, for a new top score
    float2 blends[kRows][kPackedHeads];            // of the segments before, and this one
    float earlier[kRows][kBands][4][kMayFold ? kWalkerThreads : 1];  // each thread's own
  };

  __device__ Walker(const LayerView& layer, const Partials& partials, const Work& work, int kv_head,
                    Shared& shared)
      : layer_(layer),
        partials_(partials),
        work_(work),
        shared_(shared),
        kv_head_(kv_head),
        heads_(layer.shape.query_heads / layer.shape.kv_heads) {}

  // L2 is filled two pages ahead. Keys and values take turns in the registers.
  __device__ void run() {
    Cursor now = Cursor::at(work_.share, work_);
    Cursor next = now.next(work_);
    const std::byte* page = page_at(now);
    if (warp_index() == kWarps - 1) {
      prefetch(page);
      prefetch(page_at(next));
    }
    prepare();
    __syncthreads();

    Keys<Page> keys;
    keys.load(page);
    while (now.valid()) {
      const Cursor later = next.next(work_);
      score(keys);
      Values<Page> values;
      values.load(page);
      if (next.valid()) page = page_at(next);
      __syncthreads();
      if (warp_index() < kRows) weigh(now);
      if (warp_index() == kWarps - 1) prefetch(page_at(later));
      __syncthreads();
      if (now.page == work_.last_page()) values.keep_first(work_.last_position() % kPageTokens + 1);
      accumulate(values);
      // After the last page this load is idle, but without a branch it can start among the MMAs.
      keys.load(page);
      if (now.ends_segment()) end_segment(now);
      now = next;
      next = later;
    }
  }

 private:
  using Transformer = HeadTransformer<Page::kGroups>;

  __device__ static int quad() { return lane_index() / 4; }
  __device__ static int in_quad() { return lane_index() % 4; }
  __device__ bool folded() const { return kMayFold && partials_.folded(); }
  // The row that this warp prepares and weighs. A short tile repeats its last.
  __device__ int own_row() const { return kRows == 1 ? 0 : min(warp_index(), work_.rows - 1); }

  __device__ const std::byte* page_at(const Cursor& cursor) const {
    return cursor.valid() ? layer_.page(work_.first_page + cursor.page, kv_head_) : nullptr;
  }
  __device__ void prefetch(const std::byte* page) const {
    if (page != nullptr) prefetch_page(page, layer_.head_bytes);
  }

  // Waits for the previous kernel, then fills in the queries. Spare columns repeat the last head.
  __device__ void prepare() {
    const Transformer transformer(layer_.query_transform, work_.position + own_row());
    const auto load_query = [&](int column) {
      const int head = kv_head_ * heads_ + min(column, heads_ - 1);
      return transformer.load(layer_.query(work_.first_row + own_row(), head));
    };
    if constexpr (kRows == 1) {
      const bool has_last_page =
          (segments_through(work_.position) - 1) % work_.shares == work_.share;
      const bool writes = has_last_page && warp_index() >= kWarps - 2;
      const CacheWriter<Page> writer(layer_, work_.first_row, work_.position, work_.first_page,
                                     kv_head_, warp_index() % 2 == 1);
      await_previous_kernel();
      const auto to_cache = writer.load();
      const auto first = load_query(warp_index());
      const auto second = load_query(warp_index() + kWarps);
      if (writes) writer.store(to_cache);
      store_query(transformer, first, shared_.queries[0][warp_index()]);
      store_query(transformer, second, shared_.queries[0][warp_index() + kWarps]);
    } else {
      await_previous_kernel();
#pragma unroll 4
      for (int column = 0; column < kPackedHeads; ++column) {
        store_query(transformer, load_query(column), shared_.queries[warp_index()][column]);
      }
    }
  }

  __device__ static void store_query(const Transformer& transformer,
                                     const typename Transformer::Input& input, half* query) {
    const float scale = std::numbers::log2e_v<float> / sqrtf(float(Page::kSize));
    float head[Page::kGroups];
    transformer.apply(input, head);
#pragma unroll
    for (int i = 0; i < Page::kGroups; ++i) {
      query[Transformer::index(i)] = clamped_half(head[i] * scale);
    }
  }

  __device__ void score(const Keys<Page>& keys) {
    float scores[kRows][4] = {};
#pragma unroll
    for (int group = 0; group < Page::kGroups; ++group) {
      const float2 scale = keys.scale(group);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const half* query = &shared_.queries[row][quad()][group * kKvGroup + in_quad() * 8];
        float dots[4] = {};
        multiply(dots, keys.strips[group], *reinterpret_cast<const uint4*>(query));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          scores[row][i] = __fmaf_rn(dots[i], i < 2 ? scale.x : scale.y, scores[row][i]);
        }
      }
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = warp_index() * 16 + i / 2 * 8 + quad();
        shared_.scores[row][2 * in_quad() + i % 2][token] = scores[row][i];
      }
    }
  }

  // Lane 4g + t has head g, and tokens 8t to 8t + 7 of each run: the B operand that it will hold.
  __device__ void weigh(const Cursor& now) {
    const int row = kRows == 1 ? 0 : warp_index();
    const int visible = work_.position + own_row() + 1 - now.page * kPageTokens - in_quad() * 8;
    float scores[2][8];
    float tops[2] = {segment_.top, segment_.top};
#pragma unroll
    for (int run = 0; run < 2; ++run) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float score = shared_.scores[row][quad()][run * 32 + in_quad() * 8 + i];
        scores[run][i] = run * 32 + i < visible ? score : -INFINITY;
        tops[run] = fmaxf(tops[run], scores[run][i]);
      }
    }
    float top = fmaxf(tops[0], tops[1]);
    top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, 1));
    top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, 2));

    float total = 0;
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float even = power_of_two(scores[run][2 * i] - top);
        const float odd = power_of_two(scores[run][2 * i + 1] - top);
        pairs[i] = as_bits(__floats2half2_rn(even, odd));
        total += even + odd;
      }
      shared_.weights[row][run][lane_index()] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
    total += __shfl_xor_sync(kWholeWarp, total, 1);
    total += __shfl_xor_sync(kWholeWarp, total, 2);

    const float decay = power_of_two(segment_.top - top);
    if (in_quad() == 0) shared_.decays[row][quad()] = decay;
    segment_ = {top, __fmaf_rn(segment_.total, decay, total)};
    if (now.ends_segment()) end_softmax(now, row);
  }

  __device__ void end_softmax(const Cursor& now, int row) {
    if (folded()) {
      const float2 weights = earlier_.fold(segment_);
      if (in_quad() == 0) shared_.blends[row][quad()] = weights;
    }
    if (reports(now) && in_quad() == 0 && is_real(row, quad())) {
      partials_.softmaxes[partial_index(now, row, quad())] = folded() ? earlier_ : segment_;
    }
    segment_ = {};
  }

  __device__ void accumulate(const Values<Page>& values) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          sums_[row][band][i] *= shared_.decays[row][2 * in_quad() + i % 2];
        }
      }
    }
#pragma unroll
    for (int run = 0; run < 2; ++run) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          multiply(sums_[row][band], values.strips[band][run],
                   values.scaled(shared_.weights[row][run][lane_index()], band, run));
        }
      }
    }
  }

  // Sums i and i + 2 of a band are its indices 2g and 2g + 1, for head 2t + i.
  __device__ void end_segment(const Cursor& now) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (folded()) fold_sums(now, row);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int column = 2 * in_quad() + i;
        const bool wanted = reports(now) && is_real(row, column);
        float* out = partials_.sums + size_t(partial_index(now, row, column)) * Page::kSize +
                     warp_index() * kBands * 16 + 2 * quad();
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          float(&sums)[4] = sums_[row][band];
          if (wanted) *reinterpret_cast<float2*>(out + band * 16) = {sums[i], sums[i + 2]};
          sums[i] = sums[i + 2] = 0;
        }
      }
    }
  }

  __device__ void fold_sums(const Cursor& now, int row) {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& earlier = shared_.earlier[row][band][i][threadIdx.x];
        earlier = sums_[row][band][i] = blend(now.segment == 0 ? 0 : earlier, sums_[row][band][i],
                                              shared_.blends[row][2 * in_quad() + i % 2]);
      }
    }
  }

  // Whether the segment that ends here has a slot in the partials.
  __device__ bool reports(const Cursor& now) const {
    return !folded() || now.page == work_.last_page();
  }
  __device__ bool is_real(int row, int column) const { return row < work_.rows && column < heads_; }
  __device__ int partial_index(const Cursor& now, int row, int column) const {
    return partials_.index(work_.first_row + row, folded() ? 0 : now.segment,
                           kv_head_ * heads_ + column);
  }

  const LayerView& layer_;
  const Partials& partials_;
  const Work& work_;
  Shared& shared_;
  int kv_head_;
  int heads_;  // for each KV head
  Softmax segment_;
  Softmax earlier_;  // the segments that are folded so far
  float sums_[kRows][kBands][4] = {};
};

}  // namespace lockstep::cuda::attention
