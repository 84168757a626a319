// The tuned routes. What no guard admits takes its op's portable kernel.
#pragma once

#include <string_view>
#include <variant>
#include <vector>

#include "formats/tensor.h"
#include "ops/attention.h"
#include "ops/block_attention.h"
#include "ops/gated_delta.h"
#include "ops/routes.h"

namespace lockstep::cuda {

enum class Route {
  kTensorGemm,
  kFixedKGemm,
  kPrefillGemm,
  kByteGemm,
  kWarpGemm,
  kGroupedGemm,
  kFusedRotation,
  kFusedGdn,
  kChunkedGdn,
  kFusedStreams,
  kSplitAttention,
  kFlashAttention,
  kSparseAttention,
  kBlockAttention,
  kOverlap,
  kGraphs,
};

inline constexpr std::string_view kPortableRoute = "portable";

struct Card {
  // What the running kernels were compiled for, as in __CUDA_ARCH__: 800 is sm_80. It may be lower
  // than the card's own.
  int architecture = 0;
  bool hopper = false;  // they may use the instructions of sm_90a
  int multiprocessors = 0;
  int shared_bytes = 0;  // the most that one block may have
};

// What a guard may look at, beside the card. Never the batch.
using Problem =
    std::variant<std::monostate, TensorInfo, AttentionShape, BlockAttentionShape, GatedDeltaShape>;

class Routes {
 public:
  Routes(const Card& card, DeviceOptions options);

  bool admits(Route route, const Problem& problem = {}) const;
  std::vector<RouteInfo> list() const;
  const DeviceOptions& options() const { return options_; }

  static std::string_view name(Route route);

 private:
  Card card_;
  DeviceOptions options_;
};

// Whether packed matrices multiply the rows of prompts from 8 bits.
bool prompts_take_bytes(const Routes& routes);

}  // namespace lockstep::cuda
