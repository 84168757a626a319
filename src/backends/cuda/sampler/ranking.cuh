// Finds the largest keys of a row from the summaries of its tiles, of which thread t holds tile
// t's. Every function here is called by the whole block, and gives all threads one result.
//
// Atomics only count, or fill lists whose order does not matter.
#pragma once

#include <cub/block/block_scan.cuh>

#include "backends/cuda/sampler/tiles.cuh"

namespace lockstep::cuda::sampler {

inline constexpr int kDigitBits = 10;
inline constexpr int kDrawThreads = 1 << kDigitBits;
static_assert(kKeyBits % kDigitBits == 0);

// It goes on counting when it is full.
template <class T>
struct List {
  int size;
  T items[kDrawThreads];

  __device__ void push(T item) {
    if (const int place = atomicAdd(&size, 1); place < kDrawThreads) items[place] = item;
  }
};

// The block's shared memory.
struct Workspace {
  using Scan = cub::BlockScan<int, kDrawThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  struct Bin {
    int digit, above, size;
  };

  List<int> tiles;  // those that must be read again
  List<Key> candidates;
  Key firsts[kDrawThreads];
  Key floor;
  Key ranked[kFewTokens];
  float weights[kFewTokens];
  int histogram[kDrawThreads];
  Scan::TempStorage scan;
  Bin bin;
};

// The keys of a row's tokens.
struct Row {
  const TiledRows& rows;
  const float* logits;
  const Adjustment& adjustment;
  Leaders leaders;  // of this thread's tile

  __device__ Key key(Token token) const {
    float z[] = {clean(logits[token])};
    adjustment.apply({token}, z);
    return make_key(z[0], token);
  }

  __device__ Key largest() const {
    return reduce<kDrawThreads>(leaders.first, Larger{}, rows.tile_count);
  }

  // Each key goes to one thread.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
    scan(rows.shape.tokens, [](int place) { return place; }, visit);
  }
  template <class Visit>
  __device__ void for_each_in(const List<int>& tiles, Visit visit) const {
    const auto token_at = [&](unsigned place) {
      return rows.token_at(tiles.items[place / kTileTokens], place % kTileTokens);
    };
    scan(tiles.size * kTileTokens, token_at, visit);
  }

 private:
  template <class TokenAt, class Visit>
  __device__ void scan(int places, TokenAt token_at, Visit visit) const {
    constexpr int kLoads = 4;  // in flight
    for (int first = threadIdx.x; first < places; first += kLoads * kDrawThreads) {
      Token tokens[kLoads];
      float z[kLoads];
      bool valid[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int place = first + i * kDrawThreads;
        const Token token = token_at(min(place, places - 1));
        valid[i] = place < places && token < rows.shape.tokens;
        tokens[i] = min(token, rows.shape.tokens - 1);
        z[i] = clean(logits[tokens[i]]);
      }
      adjustment.apply(tokens, z);
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (valid[i]) visit(make_key(z[i], tokens[i]));
      }
    }
  }
};

__device__ inline int count_above(Key key, const Key* keys, int size) {
  int count = 0;
#pragma unroll 8
  for (int i = 0; i < size; ++i) count += keys[i] > key;
  return count;
}

// A floor that exactly `count` of the row's keys reach. Each pass over the row finds one digit.
__device__ inline Key find_floor(const Row& row, int count, Workspace& space) {
  constexpr int kLastDigit = kDrawThreads - 1;
  const int digit = kLastDigit - threadIdx.x;
  Key floor = 0;
  for (int shift = kKeyBits - kDigitBits; shift >= 0; shift -= kDigitBits) {
    space.histogram[digit] = 0;
    __syncthreads();
    row.for_each([&](Key key) {
      if (const Key rest = (key ^ floor) >> shift; rest <= kLastDigit) {
        atomicAdd(&space.histogram[rest], 1);
      }
    });
    __syncthreads();
    const int size = space.histogram[digit];
    int above = 0;
    Workspace::Scan(space.scan).ExclusiveSum(size, above);
    if (above < count && count <= above + size) space.bin = {digit, above, size};
    __syncthreads();
    floor |= Key(space.bin.digit) << shift;
    count -= space.bin.above;
    if (count == space.bin.size) break;
  }
  return floor;
}

// Lists the keys that reach the first of the `count`-th best tile. At least `count` keys do, and
// seldom many more. A tile is read again only if its second key is among them.
__device__ inline void list_candidates(const Row& row, int count, Workspace& space) {
  const Leaders& leaders = row.leaders;
  space.firsts[threadIdx.x] = leaders.first;
  if (threadIdx.x == 0) {
    space.floor = 1;  // for a row with fewer tiles than that
    space.tiles.size = space.candidates.size = 0;
  }
  __syncthreads();
  if (leaders.first != 0 &&
      count_above(leaders.first, space.firsts, row.rows.tile_count) == count - 1) {
    space.floor = leaders.first;
  }
  __syncthreads();
  const Key floor = space.floor;
  if (leaders.second >= floor) {
    space.tiles.push(threadIdx.x);
  } else if (leaders.first >= floor) {
    space.candidates.push(leaders.first);
  }
  __syncthreads();
  row.for_each_in(space.tiles, [&](Key key) {
    if (key >= floor) space.candidates.push(key);
  });
  __syncthreads();
}

// Leaves the row's `count` largest keys in `space.ranked`, largest first.
__device__ inline void rank_largest(const Row& row, int count, Workspace& space) {
  List<Key>& candidates = space.candidates;
  list_candidates(row, count, space);
  if (candidates.size > kDrawThreads) {
    const Key floor = find_floor(row, count, space);
    if (threadIdx.x == 0) candidates.size = 0;
    __syncthreads();
    row.for_each([&](Key key) {
      if (key >= floor) candidates.push(key);
    });
    __syncthreads();
  }
  if (threadIdx.x < candidates.size) {
    const Key key = candidates.items[threadIdx.x];
    const int rank = count_above(key, candidates.items, candidates.size);
    if (rank < count) space.ranked[rank] = key;
  }
  __syncthreads();
}

}  // namespace lockstep::cuda::sampler
