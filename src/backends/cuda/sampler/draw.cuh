// The sampler's second kernel: one block makes an output's Draw, and its thread t holds the summary
// of tile t. Every function here is called by the whole block, and gives all threads one result.
#pragma once

#include "backends/cuda/sampler/ranking.cuh"
#include "backends/cuda/sampler/summarise.cuh"
#include "backends/cuda/sampler/verdict.cuh"

namespace lockstep::cuda::sampler {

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
  score = reduce<kDrawThreads>(score, Larger{}, row.rows.tile_count);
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

// One block for each output, and a last one for the lanes that do not draw.
static __global__ void __launch_bounds__(kDrawThreads, 1) draw_kernel(Job job) {
  __shared__ Workspace space;
  __shared__ cub::Uninitialized<Settings> stored_settings;
  __shared__ Judge judge;
  allow_next_kernel();
  if (blockIdx.x >= job.step.counts->outputs) {
    await_previous_kernel();
    if (blockIdx.x + 1 == gridDim.x) clear_verdicts(job);
    return;
  }
  const Output output = job.step.outputs[blockIdx.x];
  Settings& settings = stored_settings.Alias();
  if (threadIdx.x == 0) job.load_settings(blockIdx.x, output.slot, settings);
  judge.prepare(job.step, output);
  __syncthreads();
  count_drafts(job, output.row, settings.adjustment);
  await_previous_kernel();

  const Tile tile =
      threadIdx.x < job.tile_count ? job.tiles[blockIdx.x * job.tile_count + threadIdx.x] : Tile{};
  const float* logits = job.logits.row(blockIdx.x);
  const Mass mass = reduce<kDrawThreads>(tile.mass, Sum{}, job.tile_count);

  if (settings.top_logprobs > 0) {
    rank_largest({job, logits, {}, tile.raw}, settings.top_logprobs, space);
  }
  if (threadIdx.x < kMaxTopLogprobs) {
    TokenValue top;
    if (threadIdx.x < settings.top_logprobs) {
      const Key key = space.ranked[threadIdx.x];
      top = {token_of(key), mass.logprob(value_of(key))};
    }
    job.host_draws[blockIdx.x].top[threadIdx.x] = top;
  }

  Token token = output.token;
  if (token == Output::kDraw) {
    token = draw({job, logits, settings.adjustment, tile.adjusted}, tile.winner, settings,
                 output.position, space);
  }
  // Not thread 0, whose fences would wait for the host's memory.
  if (threadIdx.x == kDrawThreads - 1) {
    Draw& result = job.host_draws[blockIdx.x];
    result.token = token;
    result.logprob = mass.logprob(clean(logits[token]));
  }
  judge.conclude(job, token, settings.adjustment.uses);
}

}  // namespace lockstep::cuda::sampler
