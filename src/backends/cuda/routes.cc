#include "backends/cuda/routes.h"

#include <algorithm>
#include <array>

#include "backends/cuda/card.h"
#include "ops/routes.h"

namespace lockstep::cuda {
namespace {

struct Entry {
  Route route;
  std::string_view name;
  std::string_view summary;
  bool (*runs_on)(const Card&);
  bool (*fits)(const Problem&);
};

constexpr bool any_card(const Card& /*card*/) { return true; }
constexpr bool ampere(const Card& card) {
  return card.architecture >= 800 && card.shared_bytes >= kAmpereSharedBytes;
}
// Later cards keep dependent launches, but not wgmma.
constexpr bool from_sm_90(const Card& card) { return card.architecture >= 900; }
// Prompts' projections run on pairs of multiprocessors.
constexpr bool hopper(const Card& card) {
  return card.hopper && card.shared_bytes >= kHopperSharedBytes && card.multiprocessors >= 2;
}

bool any_shape(const Problem& /*problem*/) { return true; }

bool has_27b_columns(const Problem& problem) {
  const int64_t columns = std::get<TensorInfo>(problem).columns;
  return columns == 5120 || columns == 6144 || columns == 17408;
}

bool has_whole_groups(const Problem& problem) {
  return std::get<TensorInfo>(problem).columns % 128 == 0;
}

bool has_tiled_heads(const Problem& problem) {
  const int size = std::get<AttentionShape>(problem).head_size;
  return size == 64 || size == 128 || size == 256;
}

bool has_drafter_heads(const Problem& problem) {
  return std::get<BlockAttentionShape>(problem).head_size == 128;
}

constexpr std::array kTable{
    Entry{Route::kTensorGemm, "tensor-gemm",
          "projections on tensor cores, from repacked weights (sm_90a)", hopper, any_shape},
    Entry{Route::kFixedKGemm, "fixed-k-gemm", "the same, compiled for the 27B's widths", hopper,
          has_27b_columns},
    Entry{Route::kPrefillGemm, "prefill-gemm", "the same, in one launch for many rows", hopper,
          any_shape},
    Entry{Route::kByteGemm, "byte-gemm", "the same, for --prefill-activations 8", hopper,
          any_shape},
    Entry{Route::kWarpGemm, "warp-gemm",
          "projections with mma.sync, where tensor-gemm is not (sm_80)", ampere, any_shape},
    Entry{Route::kGroupedGemm, "grouped-gemm",
          "each expert's rows as one product, with mma.sync (sm_80)", ampere, has_whole_groups},
    Entry{Route::kFusedRotation, "fused-rotation",
          "the input of MQ4 weights is rotated by the kernel that makes it (sm_80)", ampere,
          any_shape},
    Entry{Route::kFusedGdn, "fused-gdn", "a Gated DeltaNet layer's core in one kernel (sm_80)",
          ampere, any_shape},
    Entry{Route::kChunkedGdn, "chunked-gdn",
          "a prompt's Gated DeltaNet in chunks, on tensor cores (sm_80)", ampere, any_shape},
    Entry{Route::kFusedStreams, "fused-streams",
          "a reply's hyper-connections, from weights held in registers (sm_80)", ampere, any_shape},
    Entry{Route::kSplitAttention, "split-attention",
          "attention split over the keys, on tensor cores (sm_80)", ampere, has_tiled_heads},
    Entry{Route::kFlashAttention, "flash-attention", "a prompt's attention, with wgmma (sm_90a)",
          hopper, has_tiled_heads},
    Entry{Route::kSparseAttention, "sparse-attention",
          "attention to the blocks that an indexer picks, on tensor cores (sm_80)", ampere,
          has_tiled_heads},
    Entry{Route::kBlockAttention, "block-attention",
          "a block drafter's attention, on tensor cores (sm_80)", ampere, has_drafter_heads},
    Entry{Route::kOverlap, "overlap", "a kernel starts before the last one ends (sm_90)",
          from_sm_90, any_shape},
    Entry{Route::kGraphs, "graphs", "a step is replayed as one CUDA graph", any_card, any_shape},
};

const Entry& entry(Route route) { return *std::ranges::find(kTable, route, &Entry::route); }

}  // namespace

Routes::Routes(const Card& card, DeviceOptions options)
    : card_(card), options_(std::move(options)) {
  std::array<std::string_view, kTable.size()> names;
  std::ranges::transform(kTable, names.begin(), &Entry::name);
  check_route_names(options_, names);
}

bool Routes::admits(Route route, const Problem& problem) const {
  const Entry& found = entry(route);
  return found.runs_on(card_) && !turned_off(options_, found.name) && found.fits(problem);
}

std::vector<RouteInfo> Routes::list() const {
  std::vector<RouteInfo> routes;
  routes.reserve(kTable.size());
  for (const Entry& each : kTable) {
    routes.push_back({std::string(each.name), std::string(each.summary),
                      each.runs_on(card_) && !turned_off(options_, each.name)});
  }
  return routes;
}

std::string_view Routes::name(Route route) { return entry(route).name; }

bool prompts_take_bytes(const Routes& routes) {
  return routes.options().prefill_activations == 8 && routes.admits(Route::kTensorGemm) &&
         routes.admits(Route::kByteGemm);
}

}  // namespace lockstep::cuda
