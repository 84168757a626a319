// The end of the sampler's second kernel. Of the blocks that draw for a lane, the last to finish
// accepts its drafts and extends its reply.
#pragma once

#include "backends/cuda/sampler/summarise.cuh"
#include "ops/acceptance.h"

namespace lockstep::cuda::sampler {

// How many of a lane's outputs draw. They are its last.
__device__ inline int count_draws(const DeviceStep& step, const DeviceLane& lane) {
  if (lane.replying || lane.outputs == 0) return lane.outputs;
  return step.outputs[lane.first_output + lane.outputs - 1].token == Output::kDraw ? 1 : 0;
}

__device__ inline void clear_verdicts(const Job& job) {
  for (int lane = threadIdx.x; lane < job.step.counts->lanes; lane += blockDim.x) {
    if (count_draws(job.step, job.step.lanes[lane]) > 0) continue;
    job.verdicts[lane] = Verdict{};
    job.host_verdicts[lane] = Verdict{};
  }
}

// It lies in shared memory. The whole block of an output calls both functions, with a barrier
// between them.
class Judge {
 public:
  __device__ void prepare(const DeviceStep& step, const Output& output) {
    if (threadIdx.x >= kMaxTreeRows) return;
    const int index = step.rows[output.row].lane;
    const DeviceLane& lane = step.lanes[index];
    const int rows = count_draws(step, lane);
    if (threadIdx.x < rows) tokens_[threadIdx.x] = step.rows[lane.first_row + threadIdx.x].token;
    if (threadIdx.x > 0) return;
    lane_ = index;
    first_output_ = lane.first_output + lane.outputs - rows;
    rows_ = blockIdx.x >= first_output_ ? rows : 0;
    tree_.Alias() = lane.tree;
  }

  // The other blocks of the lane have read `uses` for the last time when they arrive.
  __device__ void conclude(const Job& job, Token token, uint32_t* uses) {
    if (threadIdx.x == 0) job.drawn[blockIdx.x] = token;
    if (rows_ == 0 || !arrives_last(&job.arrivals[lane_], rows_)) return;
    const int row = threadIdx.x;
    if (row < rows_) {
      const volatile Token* drawn = job.drawn + first_output_;
      draws_[row] = first_output_ + row == blockIdx.x ? token : drawn[row];
    }
    __syncthreads();
    if (row >= rows_) return;

    const RowSet accepted = accept_drafts(tree_.Alias(), rows_, tokens_, draws_);
    const int last = last_row(accepted);
    if (uses != nullptr && (row == 0 || (accepted >> row & 1) != 0)) {
      atomicAdd(&uses[row == 0 ? draws_[last] : tokens_[row]], Adjustment::kInReply);
    }
    if (row == 0) {
      const Verdict verdict{accepted, first_output_ + last};
      job.verdicts[lane_] = verdict;
      job.host_verdicts[lane_] = verdict;
    }
  }

 private:
  int lane_;
  int first_output_;  // that draws
  int rows_;          // that draw; zero if this block's does not
  cub::Uninitialized<Tree> tree_;
  Token tokens_[kMaxTreeRows];
  Token draws_[kMaxTreeRows];
};

}  // namespace lockstep::cuda::sampler
