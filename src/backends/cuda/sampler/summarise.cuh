// The sampler's first kernel, and what it shares with the second.
#pragma once

#include "backends/cuda/device_step.h"
#include "backends/cuda/overlap.cuh"
#include "backends/cuda/sampler/masks.h"
#include "backends/cuda/sampler/tiles.cuh"

namespace lockstep::cuda::sampler {

// What an output does not need stays zero.
struct Tile {
  Mass mass;         // of the raw logits, padding included
  Leaders raw;       // for top_logprobs
  Leaders adjusted;  // for a draw
  Key winner = 0;    // the largest z + gumbel, for Method::kAmongMany
};

// The argument of both kernels.
struct Job : TiledRows {
  DeviceStep step;
  bool drafts;               // as in the step's bounds
  const Settings* settings;  // for each slot
  Tile* tiles;               // [output][tile]
  unsigned* arrivals;        // for each lane
  Token* drawn;              // the handover's
  Verdict* verdicts;         // the handover's
  Draw* host_draws;
  Verdict* host_verdicts;
  const OutputMask* masks;  // null unless the step is masked

  // Of the output with this index.
  __device__ void load_settings(int index, int slot, Settings& to) const {
    to = settings[slot];
    if (masks != nullptr) to.adjustment.mask = masks[index].words;
  }
};

// Makes an adjustment in shared memory count the drafts on a row's path. The whole block calls it.
__device__ inline void count_drafts(const Job& job, int row, Adjustment& adjustment) {
  __shared__ Drafts drafts;
  if (!job.drafts || adjustment.uses == nullptr) return;
  const DeviceLane& lane = job.step.lanes[job.step.rows[row].lane];
  const RowSet path = lane.replying ? lane.tree.path(row - lane.first_row) : 0;
  if (path == 0) return;
  if (threadIdx.x == 0) {
    drafts.filter = 0;
    drafts.size = __popc(path);
    adjustment.drafts = &drafts;
  }
  __syncthreads();
  if (threadIdx.x < kMaxTreeRows && (path >> threadIdx.x & 1) != 0) {
    const Token token = job.step.rows[lane.first_row + threadIdx.x].token;
    drafts.tokens[__popc(path & ((1U << threadIdx.x) - 1))] = token;
    atomicOr(&drafts.filter, Drafts::mark(token));
  }
  __syncthreads();
}

// One block for each tile (x) of each output (y). The settings lie in shared memory, since with
// fewer registers more blocks have their loads in flight.
static __global__ void __launch_bounds__(kTileThreads, 4) summarise_kernel(Job job) {
  __shared__ cub::Uninitialized<Settings> stored_settings;
  allow_next_kernel();
  if (blockIdx.y >= job.step.counts->outputs) return await_previous_kernel();
  const Output output = job.step.outputs[blockIdx.y];
  Settings& settings = stored_settings.Alias();
  if (threadIdx.x == 0) job.load_settings(blockIdx.y, output.slot, settings);
  await_previous_kernel();

  TileShare share(job, job.logits.row(blockIdx.y));
  Tile tile;
  tile.mass = share.mass();  // its barrier publishes the settings
  if (settings.top_logprobs > 0) tile.raw = share.leaders();
  if (output.token == Output::kDraw) {
    count_drafts(job, output.row, settings.adjustment);
    share.adjust(settings.adjustment);
    tile.adjusted = share.leaders();
    if (settings.method == Method::kAmongMany) {
      tile.winner = share.winner(noise_key(settings.seed, settings.choice, output.position));
    }
  }
  if (threadIdx.x == 0) job.tiles[blockIdx.y * job.tile_count + blockIdx.x] = tile;
}

}  // namespace lockstep::cuda::sampler
