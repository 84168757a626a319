// Steps 3 to 5 of the selector, for one level. The whole block calls each function, and its thread
// p x kCandidates + c holds the edge from predecessor p to candidate c.
#pragma once

#include <type_traits>

#include "backends/cuda/sampler/ranking.cuh"
#include "formats/blocks.h"
#include "ops/selector.h"

namespace lockstep::cuda::sampler {

inline constexpr int kEdges = kCandidates * kCandidates;

// A codebook in its stored form.
struct CodebookView {
  const std::byte* bytes;
  DType type;
};

struct CodebookViews {
  CodebookView predecessors, successors;
  int rank;  // zero without codebooks
};

// The tokens at both ends of a level's edges.
struct Ends {
  Token before[kCandidates];
  Token after[kCandidates];
};

// Shared memory for the sums over the codebooks' columns, which are staged a chunk at a time.
class EdgeProducts {
 public:
  // Only the threads that hold an edge get a result.
  __device__ float sum(const CodebookViews& books, const Ends& ends, const float* hidden) {
    const int edge = threadIdx.x % kEdges, slice = threadIdx.x / kEdges;
    const auto* query = reinterpret_cast<const float4*>(&rows_[edge / kCandidates][slice * kSlice]);
    const auto* key =
        reinterpret_cast<const float4*>(&rows_[kCandidates + edge % kCandidates][slice * kSlice]);
    float sum = 0;
    for (int first = 0; first < books.rank; first += kChunk) {
      stage(books, ends, hidden, first);
      __syncthreads();
#pragma unroll 4
      for (int i = 0; i < kSlice / 4; ++i) {
        const float4 a = query[i], b = key[i];
        sum = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
      }
      __syncthreads();
    }
    partial_[slice][edge] = sum;
    __syncthreads();
    if (slice > 0) return 0;
    for (int i = 1; i < kSlices; ++i) sum += partial_[i][edge];
    return sum;
  }

 private:
  static constexpr int kChunk = 256;
  static constexpr int kSlices = kDrawThreads / kEdges, kSlice = kChunk / kSlices;
  static constexpr int kRowThreads = kDrawThreads / (2 * kCandidates);
  static constexpr int kLoads = kChunk / kRowThreads;

  // The predecessors' rows times `hidden`, then the candidates' rows. Zeros follow the last column.
  __device__ void stage(const CodebookViews& books, const Ends& ends, const float* hidden,
                        int first) {
    const int row = threadIdx.x / kRowThreads, place = threadIdx.x % kRowThreads;
    const bool before = row < kCandidates;
    const CodebookView book = before ? books.predecessors : books.successors;
    const Token token = before ? ends.before[row] : ends.after[row - kCandidates];
    float values[kLoads] = {};
    visit_block(book.type, [&]<class Block>(const Block*) {
      // A codebook is never rotated.
      if constexpr (!std::is_same_v<Block, BlockMq4> && !std::is_same_v<Block, BlockMq4V2>) {
        const Block* blocks = reinterpret_cast<const Block*>(book.bytes) +
                              size_t(token) * (books.rank / Block::kValues);
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          const unsigned column = min(first + place + i * kRowThreads, books.rank - 1);
          values[i] = blocks[column / Block::kValues].value(column % Block::kValues);
        }
      }
    });
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int column = first + place + i * kRowThreads;
      const float factor = before ? hidden[min(column, books.rank - 1)] : 1;
      rows_[row][column - first] = column < books.rank ? values[i] * factor : 0;
    }
  }

  alignas(16) float rows_[2 * kCandidates][kChunk + 4];  // the padding spreads rows over the banks
  float partial_[kSlices][kEdges];
};

// Shared memory for weighing the edges that leave each predecessor against one another.
class EdgeChances {
 public:
  struct Result {
    float chance;
    bool likeliest;
  };

  // `score` is after step 3. Only the first `count` candidates are real.
  __device__ Result weigh(const Settings& settings, int position, Token token, float score,
                          int count) {
    const bool held = threadIdx.x < kEdges;
    const bool real = held && threadIdx.x % kCandidates < count;
    const int p = threadIdx.x % kEdges / kCandidates;
    Key key = 0;
    if (real) {
      Adjustment adjustment = settings.adjustment;
      adjustment.scale = 1;
      float z[] = {score};
      adjustment.apply({token}, z);
      key = make_key(z[0], token);
    }
    if (settings.temperature > 0) {
      if (held) adjusted_[threadIdx.x] = key;
      __syncthreads();
      if (real) {
        const uint64_t noise = noise_key(settings.seed, settings.choice, position);
        const float noisy = clean(fmaf(settings.temperature, gumbel(noise, token), value_of(key)));
        const bool kept = keeps(settings, key, &adjusted_[p * kCandidates], count);
        key = make_key(kept ? noisy : -kInfinity, token);
      }
    }
    if (held) final_[threadIdx.x] = key;
    __syncthreads();
    if (!real) return {0, false};

    const Key* rivals = &final_[p * kCandidates];
    const Key best = largest(rivals);
    // The best has a chance even if it is -infinity.
    const auto share = [&](Key each) {
      return each == best ? 1 : weight(value_of(each), value_of(best));
    };
    float total = 0;
#pragma unroll 4
    for (int c = 0; c < count; ++c) total += share(rivals[c]);
    return {share(key) / total, key == best};
  }

 private:
  __device__ static Key largest(const Key* keys) {
    Key best = 0;
#pragma unroll
    for (int c = 0; c < kCandidates; ++c) best = max(best, keys[c]);
    return best;
  }

  // Whether top_k, top_p and min_p keep a key.
  __device__ static bool keeps(const Settings& settings, Key key, const Key* rivals, int count) {
    const Key top = largest(rivals);
    if (key == top) return true;
    const auto gap = [&](Key each) {
      return (value_of(each) - value_of(top)) * settings.adjustment.scale;
    };
    const auto in_top_k = [&](Key each) {
      return settings.top_k == 0 || settings.top_k >= count ||
             count_above(each, rivals, kCandidates) < settings.top_k;
    };
    if (!in_top_k(key) || !(gap(key) >= settings.log_min_p)) return false;
    Shares shares;
#pragma unroll 4
    for (int c = 0; c < count; ++c) {
      const float share = in_top_k(rivals[c]) ? __expf(gap(rivals[c])) : 0;
      shares = shares + Shares{rivals[c] > key ? share : 0, share};
    }
    return shares.within(settings.top_p);
  }

  Key adjusted_[kEdges];
  Key final_[kEdges];
};

}  // namespace lockstep::cuda::sampler
