// One block that attends on tensor cores: a team of up to 16 query heads of one row, over a run of
// the keys that the row sees. Each key has a Place of its own, so drafts take no other code.
// A round of 64 keys has one barrier, and the next round's loads start after it:
//
//   score        each warp scores 16 keys, which go from memory straight to registers
//   weigh        every warp turns all the scores into weights, as the A operands that it needs
//   accumulate   each warp adds a quarter of every value, from shared memory, to its sums
//
// Heads never meet in the arithmetic, so the spare ones of a team may hold anything.
#pragma once

#include "backends/cuda/attention/head.cuh"
#include "backends/cuda/attention/segments.cuh"
#include "backends/cuda/overlap.cuh"
#include "backends/cuda/sparse/index.cuh"
#include "backends/cuda/sparse/page.cuh"

namespace lockstep::cuda::attention {

inline constexpr int kTeamHeads = 16;

template <class Page>
class Gatherer {
  static constexpr int kRoundKeys = kWarps * 16;
  static constexpr int kOctets = kRoundKeys / 8;
  static constexpr int kOwnIndices = Page::kSize / kWarps;
  static constexpr int kPieceIndices = 16 / sizeof(typename Page::Number);

 public:
  // The padding keeps reads free of bank conflicts. Rounds take turns with the two sides.
  struct Shared {
    alignas(16) half queries[kTeamHeads][Page::kSize + 32];
    alignas(16) std::byte values[2][kRoundKeys][Page::kTokenBytes + 16];
    alignas(16) float scores[2][kTeamHeads][kRoundKeys + 8];
    alignas(16) uint16_t value_scales[2][Page::kGroups][kRoundKeys];
  };

  __device__ Gatherer(const LayerView& layer, const IndexView& index, int row, int team,
                      Shared& shared)
      : layer_(layer),
        shared_(shared),
        lane_(layer.step.lanes[layer.step.rows[row].lane]),
        sight_(index.sight(row)),
        picks_(index.picks_of(row)),
        path_(logged_path(lane_, row - lane_.first_row)),
        row_(row),
        kv_head_(team % layer.shape.kv_heads) {
    const int group = layer.shape.query_heads / layer.shape.kv_heads;
    const int before = team / layer.shape.kv_heads * kTeamHeads;
    first_head_ = kv_head_ * group + before;
    heads_ = min(kTeamHeads, group - before);
  }

  // Waits for the previous kernel. Reads the keys from `first` up to `end`, at least one.
  __device__ void run(int first, int end) {
    const HeadTransformer<Page::kGroups> transformer(for_page<Page>(layer_.query_transform),
                                                     layer_.step.rows[row_].position);
    await_previous_kernel();
    fetch(first, end, 0);
#pragma unroll 1
    for (int head = warp_index(); head < heads_; head += kWarps) {
      store_query(transformer, transformer.load(layer_.query(row_, first_head_ + head)),
                  shared_.queries[head]);
    }
    __syncthreads();
    for (int side = 0; first < end; first += kRoundKeys, side ^= 1) {
      score(end - first, side);
      await_copies<0>();
      __syncthreads();
      if (first + kRoundKeys < end) fetch(first + kRoundKeys, end, side ^ 1);
      uint32_t weights[2][kOctets];
      weigh(side, weights);
      accumulate(side, weights);
    }
  }

  // Calls report(head, softmax, index, sums) for each pair of values that this thread has summed.
  template <class Report>
  __device__ void finish(const Report& report) const {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      Softmax softmax = softmaxes_[lower];
      softmax.total += __shfl_xor_sync(kWholeWarp, softmax.total, 1);
      softmax.total += __shfl_xor_sync(kWholeWarp, softmax.total, 2);
      const int head = 8 * lower + quad();
#pragma unroll
      for (int tile = 0; tile < kOwnIndices / 8; ++tile) {
        if (head >= heads_) continue;
        report(first_head_ + head, softmax, warp_index() * kOwnIndices + 8 * tile + 2 * in_quad(),
               float2{sums_[tile][2 * lower], sums_[tile][2 * lower + 1]});
      }
    }
  }

 private:
  __device__ static int quad() { return lane_index() / 4; }
  __device__ static int in_quad() { return lane_index() % 4; }
  // In a round. A quad fetches two.
  __device__ static int own_key(int lower) { return warp_index() * 16 + 8 * lower + quad(); }

  // Keys past the end repeat the last one, since a weight of zero would not remove a stale NaN.
  __device__ void fetch(int first, int end, int side) {
    Place places[2];
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int position = sight_.position_of(min(first + own_key(lower), end - 1), picks_);
      places[lower] = place_on(layer_, lane_, path_, position, kv_head_);
    }
    keys_.gather(places);
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const uint32_t to = shared_address(shared_.values[side][own_key(lower)]) + 16 * in_quad();
      const std::byte* from = Page::numbers(places[lower], true) + 16 * in_quad();
#pragma unroll
      for (int offset = 0; offset < Page::kTokenBytes; offset += 64) {
        start_copy(to + offset, from + offset);
      }
      if (has_scales()) {
        value_scales_[lower] =
            reinterpret_cast<const uint32_t&>(Page::scale(places[lower], true, 2 * in_quad()));
      }
    }
    commit_copies();
  }

  __device__ static bool has_scales() { return Page::kQ8 && 2 * in_quad() < Page::kGroups; }

  // Of the round's keys, the first `count` exist.
  __device__ void score(int count, int side) {
    float scores[2][4] = {};
#pragma unroll
    for (int group = 0; group < Page::kGroups; ++group) {
      const float2 scale = keys_.scale(group);
#pragma unroll
      for (int panel = 0; panel < 2; ++panel) {
        const half* query = &shared_.queries[8 * panel + quad()][group * kKvGroup + 8 * in_quad()];
        float dots[4] = {};
        multiply(dots, keys_.strips[group], *reinterpret_cast<const uint4*>(query));
#pragma unroll
        for (int i = 0; i < 4; ++i) scores[panel][i] += dots[i] * (i < 2 ? scale.x : scale.y);
      }
    }
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int key = own_key(lower);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        shared_.scores[side][i / 2 * 8 + 2 * in_quad() + i % 2][key] =
            key < count ? scores[i / 2][2 * lower + i % 2] : -INFINITY;
      }
      if (has_scales()) {
        shared_.value_scales[side][2 * in_quad()][key] = value_scales_[lower] & 0xFFFF;
        shared_.value_scales[side][2 * in_quad() + 1][key] = value_scales_[lower] >> 16;
      }
    }
  }

  // Lane 4g + t has heads g and g + 8, and keys 2t and 2t + 1 of each eight. Its totals are of
  // those keys alone.
  __device__ void weigh(int side, uint32_t (&weights)[2][kOctets]) {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const auto* row = reinterpret_cast<const float2*>(shared_.scores[side][8 * lower + quad()]);
      Softmax& softmax = softmaxes_[lower];
      float2 scores[kOctets];
      float top = softmax.top;
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        scores[i] = row[4 * i + in_quad()];
        top = fmaxf(top, fmaxf(scores[i].x, scores[i].y));
      }
      top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, 1));
      top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, 2));
      const float decay = power_of_two(softmax.top - top);
      softmax = {top, softmax.total * decay};
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        const float2 pair{power_of_two(scores[i].x - top), power_of_two(scores[i].y - top)};
        weights[lower][i] = as_bits(__floats2half2_rn(pair.x, pair.y));
        softmax.total += pair.x + pair.y;
      }
#pragma unroll
      for (float(&sums)[4] : sums_) {
        sums[2 * lower] *= decay;
        sums[2 * lower + 1] *= decay;
      }
    }
  }

  // A piece is 16 bytes of each value. Transposed as halves, a Q8 piece gives a lane the codes of
  // two indices for two keys. A value's scale goes into the weights.
  __device__ void accumulate(int side, const uint32_t (&weights)[2][kOctets]) {
    const int first_index = warp_index() * kOwnIndices;
#pragma unroll
    for (int run = 0; run < kRoundKeys / 32; ++run) {
      const uint32_t row = shared_address(shared_.values[side][32 * run + lane_index()]) +
                           first_index * sizeof(typename Page::Number);
      uint32_t scaled[2][4];
#pragma unroll
      for (int piece = 0; piece < kOwnIndices / kPieceIndices; ++piece) {
#pragma unroll
        for (int i = 0; i < 8 && piece * kPieceIndices % kKvGroup == 0; ++i) {
          const int octet = 4 * run + i / 2;
          scaled[i / 4][i % 4] = scale(weights[i % 2][octet], side,
                                       (first_index + piece * kPieceIndices) / kKvGroup, octet);
        }
        uint32_t words[4];
        load_transposed(words, row + 16 * piece);
#pragma unroll
        for (int tile = 0; tile < kPieceIndices / 8; ++tile) {
#pragma unroll
          for (int step = 0; step < 2; ++step) {
            warp_mma(sums_[piece * kPieceIndices / 8 + tile], scaled[step],
                     halves(words[2 * step], tile), halves(words[2 * step + 1], tile));
          }
        }
      }
    }
  }

  __device__ uint32_t scale(uint32_t weights, int side, int group, int octet) const {
    if constexpr (Page::kQ8) {
      const auto* scales = reinterpret_cast<const half2*>(shared_.value_scales[side][group]);
      return as_bits(__hmul2(as_half2(weights), scales[4 * octet + in_quad()]));
    }
    return weights;
  }

  __device__ static uint32_t halves(uint32_t word, int tile) {
    if constexpr (Page::kQ8) return Page::Strip::widen(word, tile == 0 ? 0x4240 : 0x4341);
    return word;
  }

  const LayerView& layer_;
  Shared& shared_;
  const DeviceLane& lane_;
  Sight sight_;
  const int* picks_;
  RowSet path_;
  int row_;
  int kv_head_;
  int first_head_;
  int heads_;
  GatheredKeys<Page> keys_{};
  uint32_t value_scales_[2] = {};  // two groups of this lane's two keys
  Softmax softmaxes_[2];
  float sums_[kOwnIndices / 8][4] = {};
};

}  // namespace lockstep::cuda::attention
