// The sampler's second kernel: one block makes an output's Draw, and its thread t holds the summary
// of tile t. Every function here is called by the whole block, and gives all threads one result.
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

  cub::Uninitialized<Settings> settings;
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
  const Job& job;
  const float* logits;
  Adjustment adjustment;
  Leaders leaders;  // of this thread's tile

  __device__ Key key(Token token) const {
    float z[] = {clean(logits[token])};
    adjustment.apply({token}, z);
    return make_key(z[0], token);
  }

  __device__ Key largest() const {
    return reduce<kDrawThreads>(leaders.first, Larger{}, job.tile_count);
  }

  // Each key goes to one thread.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
    scan(job.shape.tokens, [](int place) { return place; }, visit);
  }
  template <class Visit>
  __device__ void for_each_in(const List<int>& tiles, Visit visit) const {
    const auto token_at = [&](unsigned place) {
      return job.token_at(tiles.items[place / kTileTokens], place % kTileTokens);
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
        valid[i] = place < places && token < job.shape.tokens;
        tokens[i] = min(token, job.shape.tokens - 1);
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
      count_above(leaders.first, space.firsts, row.job.tile_count) == count - 1) {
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

// The weights that decide whether top_p keeps a token.
struct Shares {
  float above = 0;  // of the larger tokens
  float total = 0;  // of all that top_k keeps

  __device__ friend Shares operator+(const Shares& a, const Shares& b) {
    return {a.above + b.above, a.total + b.total};
  }
  __device__ bool within(float top_p) const { return top_p >= 1 || above < top_p * total; }
};

__device__ inline Token draw_among_few(const Row& row, const Settings& settings, uint64_t noise,
                                       Workspace& space) {
  const int count = settings.top_k;
  const int rank = threadIdx.x;
  rank_largest(row, count, space);
  const float largest = value_of(space.ranked[0]);
  if (rank < count) space.weights[rank] = weight(value_of(space.ranked[rank]), largest);
  __syncthreads();
  Key score = 0;
  if (rank < count) {
    Shares shares;
    for (int i = 0; i < count; ++i) {
      if (i == rank) shares.above = shares.total;
      shares.total += space.weights[i];
    }
    const Key key = space.ranked[rank];
    const bool kept =
        shares.within(settings.top_p) && value_of(key) >= largest + settings.log_min_p;
    if (kept || rank == 0) score = add_noise(key, noise);
  }
  return token_of(reduce<kDrawThreads>(score, Larger{}, count));
}

// The token with the largest z + gumbel, of those whose keys reach a floor. A tile is read again
// only if its own winner is under the floor, yet beats the best that the summaries offer.
__device__ inline Token find_winner(const Row& row, Key tile_winner, Key floor, uint64_t noise,
                                    Workspace& space) {
  Key score = 0;
  if (row.leaders.first >= floor) {
    score =
        row.key(token_of(tile_winner)) >= floor ? tile_winner : add_noise(row.leaders.first, noise);
  }
  if (threadIdx.x == 0) space.tiles.size = 0;
  score = reduce<kDrawThreads>(score, Larger{}, row.job.tile_count);
  if (tile_winner > score && row.leaders.second >= floor) space.tiles.push(threadIdx.x);
  __syncthreads();
  if (space.tiles.size == 0) return token_of(score);
  row.for_each_in(space.tiles, [&](Key key) {
    if (key >= floor) score = max(score, add_noise(key, noise));
  });
  return token_of(reduce<kDrawThreads>(score, Larger{}));
}

// The cut of top_p is never searched for. If it keeps the winner of a wider set, that token wins
// the narrower set too. If not, it keeps only larger tokens, and those go into another round. A
// round leaves a uniformly random share of the probability, so whatever the logits there are at
// most 1 + ln(1 / top_p) rounds on average, of one pass each.
__device__ inline Token draw_among_many(const Row& row, Key tile_winner, const Settings& settings,
                                        uint64_t noise, Workspace& space) {
  const Key first = row.largest();
  const float largest = value_of(first);
  const Key top_k_floor = settings.top_k > 0 ? find_floor(row, settings.top_k, space) : 0;
  const Key min_p_floor = make_key(largest + settings.log_min_p, kLastToken);
  Key floor = min(max(top_k_floor, min_p_floor), first);
  while (true) {
    const Token winner = find_winner(row, tile_winner, floor, noise, space);
    if (settings.top_p >= 1 || winner == token_of(first)) return winner;
    floor = row.key(winner) + 1;
    Shares shares;
    row.for_each([&](Key key) {
      const float share = weight(value_of(key), largest);
      shares = shares + Shares{key >= floor ? share : 0, key >= top_k_floor ? share : 0};
    });
    if (reduce<kDrawThreads>(shares, Sum{}).within(settings.top_p)) return winner;
  }
}

__device__ inline Token draw(const Row& row, Key tile_winner, const Settings& settings,
                             int position, Workspace& space) {
  if (settings.method == Method::kGreedy) return token_of(row.largest());
  const uint64_t noise = noise_key(settings.seed, settings.choice, position);
  return settings.method == Method::kAmongFew
             ? draw_among_few(row, settings, noise, space)
             : draw_among_many(row, tile_winner, settings, noise, space);
}

// One block for each output.
static __global__ void __launch_bounds__(kDrawThreads, 1) draw_kernel(Job job) {
  __shared__ Workspace space;
  allow_next_kernel();
  if (blockIdx.x >= job.step.counts->outputs) return await_previous_kernel();
  const Output output = job.step.outputs[blockIdx.x];
  const Settings& settings = space.settings.Alias();
  if (threadIdx.x == 0) space.settings.Alias() = job.settings[output.slot];
  __syncthreads();
  await_previous_kernel();

  const Tile tile =
      threadIdx.x < job.tile_count ? job.tiles[blockIdx.x * job.tile_count + threadIdx.x] : Tile{};
  const float* logits = job.logits.row(blockIdx.x);
  const Mass mass = reduce<kDrawThreads>(tile.mass, Sum{}, job.tile_count);
  Draw& result = job.draws[blockIdx.x];

  if (settings.top_logprobs > 0) {
    rank_largest({job, logits, {}, tile.raw}, settings.top_logprobs, space);
  }
  if (threadIdx.x < kMaxTopLogprobs) {
    TokenValue top;
    if (threadIdx.x < settings.top_logprobs) {
      const Key key = space.ranked[threadIdx.x];
      top = {token_of(key), mass.logprob(value_of(key))};
    }
    result.top[threadIdx.x] = top;
  }

  Token token = output.token;
  if (token == Output::kDraw) {
    token = draw({job, logits, settings.adjustment, tile.adjusted}, tile.winner, settings,
                 output.position, space);
    // No thread reads `uses` after the last barrier of a draw.
    uint32_t* uses = settings.adjustment.uses;
    if (threadIdx.x == 0 && uses != nullptr) atomicAdd(&uses[token], Adjustment::kInReply);
  }
  if (threadIdx.x == 0) {
    result.token = token;
    result.logprob = mass.logprob(clean(logits[token]));
  }
}

}  // namespace lockstep::cuda::sampler
