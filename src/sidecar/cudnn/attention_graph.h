// Attention as a graph of cuDNN's operations, in the form that its fused engines recognise.
#pragma once

#include <vector>

#include "sidecar/abi.h"
#include "sidecar/cudnn/descriptor.h"

namespace lockstep::sidecar::cudnn {

// The graph is as large as the limits, and reads a call's true counts from device memory.
class AttentionGraph {
 public:
  AttentionGraph(cudnnHandle_t handle, const LockstepSidecarShape& shape,
                 const LockstepSidecarLimits& limits, bool causal);

  const Descriptor& descriptor() const { return graph_; }

  // Binds the graph's tensors to the call, until the next.
  Descriptor bind(const LockstepSidecarCall& call);

 private:
  bool causal_;
  alignas(16) float scale_ = 0;
  std::vector<Descriptor> parts_;
  Descriptor graph_;
};

}  // namespace lockstep::sidecar::cudnn
