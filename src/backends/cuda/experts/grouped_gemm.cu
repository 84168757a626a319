// The route grouped-gemm: a block multiplies some slabs of one expert by one run.
//
// The columns of gate and up are cut into kSlices. Each slice's sum starts from zero, and they are
// added in order. For a short run, different warps take the slices, so that a single row has work
// for every multiprocessor. For a long run one warp takes them in turn, with the same bits.
#include <algorithm>

#include "backends/cuda/activations.cuh"
#include "backends/cuda/card.h"
#include "backends/cuda/experts/run_inputs.cuh"
#include "backends/cuda/overlap.cuh"
#include "backends/cuda/projection/packed_matrix.cuh"
#include "backends/cuda/projection/repack.h"
#include "backends/cuda/projection/swiglu.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kSlices = 4;

struct GroupedProduct {
  ExpertsPlan plan;
  PackedExperts matrices[2][3];  // in the order of matrices_of()
  int run_blocks;
};

// Warps count through the slabs, then through gate and up, and then through the slices.
template <class Run, bool kGated>
struct BlockWork {
  static constexpr bool kShort = Run::kPlaces == ExpertProducts::kShortRun;
  static constexpr int kTeams = kGated && kShort ? kSlices : 1;
  static constexpr int kSlabs = kTileWarps / (kGated ? 2 * kTeams : 1);
  static constexpr int kEights = Run::kPlaces / 8;

  // What only the epilogue needs waits here, to leave the registers to the loads.
  struct Memory {
    ExpertRun run;
    TermPlace places[Run::kPlaces];
    float2 row_scales[kTileThreads / 4];                         // for each quad
    float4 totals[kGated ? kTileWarps : 1][kEights][kWarpSize];  // in the order of Sums
  };
  static constexpr int kSharedBytes = Run::kSharedBytes + sizeof(Memory);
  static_assert(kSharedBytes <= kAmpereSharedBytes);
};

#if __CUDA_ARCH__ >= 800
constexpr int kGroupsAhead = 6;  // in L2, for a long run. A short one asks for all at once

// Without a wait, L1 may still hold the plan of the layer before.
template <class T>
__device__ T load_past_l1(const T* from) {
  static_assert(sizeof(T) == sizeof(uint4));
  const uint4 words = __ldcg(reinterpret_cast<const uint4*>(from));
  T value;
  memcpy(&value, &words, sizeof value);
  return value;
}

__device__ float4 add(float4 a, float4 b) {
  return {__fadd_rn(a.x, b.x), __fadd_rn(a.y, b.y), __fadd_rn(a.z, b.z), __fadd_rn(a.w, b.w)};
}

// Undoes the gains of the thread's two rows, for eight places.
__device__ float4 without_gains(const float* sums, float2 scales) {
  return {__fmul_rn(sums[0], scales.x), __fmul_rn(sums[1], scales.x), __fmul_rn(sums[2], scales.y),
          __fmul_rn(sums[3], scales.y)};
}

template <class Work>
__device__ void store_hidden(const ExpertsPlan& plan, int first_slab,
                             const typename Work::Memory& memory) {
  const ExpertRun run = memory.run;
  const int lane = threadIdx.x % kWarpSize;
  for (int i = threadIdx.x / kWarpSize; i < Work::kSlabs * Work::kEights; i += kTileWarps) {
    const int slab = i % Work::kSlabs, eight = i / Work::kSlabs;
    float4 gate{}, up{};
#pragma unroll
    for (int team = 0; team < Work::kTeams; ++team) {
      gate = add(gate, memory.totals[2 * team * Work::kSlabs + slab][eight][lane]);
      up = add(up, memory.totals[(2 * team + 1) * Work::kSlabs + slab][eight][lane]);
    }
    const auto store = [&](int place, float2 gates, float2 ups) {
      if (place >= run.places) return;
      const float scale = memory.places[place].scale;
      half* to =
          plan.hidden.at(run.first_place + place, (first_slab + slab) * kSlabRows + lane / 4 * 2);
      *reinterpret_cast<half2*>(to) = {OperandView::narrow(swiglu(gates.x * scale, ups.x * scale)),
                                       OperandView::narrow(swiglu(gates.y * scale, ups.y * scale))};
    };
    store(8 * eight + lane % 4 * 2, {gate.x, gate.z}, {up.x, up.z});
    store(8 * eight + lane % 4 * 2 + 1, {gate.y, gate.w}, {up.y, up.w});
  }
}

template <class Work>
__device__ void store_terms(const ExpertsPlan& plan, int first_slab, const float* sums,
                            const typename Work::Memory& memory) {
  const int column = first_slab * kSlabRows + threadIdx.x / 4 * 2, count = memory.run.places;
  const float2 row_scales = memory.row_scales[threadIdx.x / 4];
  const TermPlace* places = memory.places;
#pragma unroll
  for (int eight = 0; eight < Work::kEights; ++eight) {
    const auto store = [&](int place, float first, float second) {
      if (place >= count) return;
      const float weight = places[place].weight / OperandView::kShrink;
      *reinterpret_cast<float2*>(plan.term(places[place].term) + column) = {first * weight,
                                                                            second * weight};
    };
    const float4 values = without_gains(sums + 4 * eight, row_scales);
    store(8 * eight + threadIdx.x % 4 * 2, values.x, values.z);
    store(8 * eight + threadIdx.x % 4 * 2 + 1, values.y, values.w);
  }
}
#endif

// From the inputs to the hidden values if kGated, and else from those to the terms. The first lets
// the second start only once the plan is complete, so that it finds its weights meanwhile.
template <class Run, bool kGated>
__global__ void __launch_bounds__(kTileThreads, BlockWork<Run, kGated>::kShort ? 4 : 2)
    grouped_kernel(const __grid_constant__ GroupedProduct product) {
#if __CUDA_ARCH__ >= 800
  using Work = BlockWork<Run, kGated>;
  extern __shared__ __align__(128) char bytes[];
  auto& memory = *reinterpret_cast<typename Work::Memory*>(bytes + Run::kSharedBytes);
  if constexpr (kGated) await_previous_kernel();
  allow_next_kernel();

  const ExpertsPlan& plan = product.plan;
  const ExpertRun run = load_past_l1(plan.runs + blockIdx.x / product.run_blocks);
  const int warp = threadIdx.x / kWarpSize,
            first_slab = blockIdx.x % product.run_blocks * Work::kSlabs;
  const bool shared = run.expert == plan.shared_expert;
  const PackedExperts& matrix = product.matrices[shared][kGated ? warp / Work::kSlabs % 2 : 2];
  if (run.places == 0 || first_slab * kSlabRows >= matrix.rows) return await_previous_kernel();

  const ExpertSlab slab(matrix, shared ? 0 : run.expert, first_slab + warp % Work::kSlabs);
  const int slice = kGated ? divide_up(matrix.groups, int{kSlices}) : matrix.groups;
  int group = Work::kTeams > 1 ? warp / (2 * Work::kSlabs) * slice : 0;
  const int end = Work::kTeams > 1 ? min(group + slice, matrix.groups) : matrix.groups;
#pragma unroll 1
  for (int i = group; i < (Work::kShort ? end : min(kGroupsAhead, end)); ++i) slab.prefetch(i);
  const float2 row_scales = slab.row_scales();
  if (threadIdx.x < run.places) {
    memory.places[threadIdx.x] = load_past_l1(plan.places + run.first_place + threadIdx.x);
  }
  if (threadIdx.x % 4 == 0) memory.row_scales[threadIdx.x / 4] = row_scales;
  if (threadIdx.x == 0) memory.run = run;
  __syncthreads();
  if constexpr (!kGated) await_previous_kernel();
  const auto rows = [&](int place) {
    return kGated ? plan.inputs.pieces(memory.places[place].row)
                  : plan.hidden.pieces(run.first_place + place);
  };
  const Run inputs(rows, run.places, matrix.groups, bytes);

  bool first = true;
  do {
    Sums<Run::kPlaces> sums = {};
#pragma unroll 1
    for (const int slice_end = min(group + slice, end); group < slice_end; ++group) {
      if (!Work::kShort && group + kGroupsAhead < end) slab.prefetch(group + kGroupsAhead);
      inputs.multiply(sums, slab, group);
    }
    if constexpr (kGated) {
#pragma unroll
      for (int eight = 0; eight < Work::kEights; ++eight) {
        float4& total = memory.totals[warp][eight][threadIdx.x % kWarpSize];
        total = add(first ? float4{} : total,
                    without_gains(sums + 4 * eight, memory.row_scales[threadIdx.x / 4]));
      }
      first = false;
    } else {
      store_terms<Work>(plan, first_slab, sums, memory);
    }
  } while (kGated && !Work::kShort && group < end);
  if constexpr (kGated) {
    __syncthreads();
    store_hidden<Work>(plan, first_slab, memory);
  }
#endif
}

class GroupedProducts final : public ExpertProducts {
 public:
  // One allocation holds all six matrices, since each would be rounded up to whole pages.
  GroupedProducts(Context& context, const ExpertsSpec& spec)
      : context_(context), shape_(spec.shape) {
    const auto matrices = matrices_of(spec);
    std::array<Tensor, 6> stored;
    size_t bytes = 0;
    for (size_t i = 0; i < stored.size(); ++i) {
      const TensorInfo& matrix = *matrices[i];
      stored[i] = {i % 3 == 2 ? paired_rows(matrix, spec.width()) : matrix, matrices[i]->bytes};
      bytes += PackedMatrix::bytes(stored[i]);
    }
    data_ = DeviceArray<char>(bytes);
    char* next = data_.data();
    for (size_t i = 0; i < stored.size(); ++i) {
      product_.matrices[i / 3][i % 3] =
          pack(*matrices[i], stored[i], i < 3 ? shape_.count : 1, next);
      next += PackedMatrix::bytes(stored[i]);
    }
  }

  std::string_view route() const override { return Routes::name(Route::kGroupedGemm); }
  // Short runs, while the average expert needs only one.
  int run_places(int rows) const override {
    return rows * shape_.used <= kShortRun * shape_.count ? kShortRun : LongRun::kPlaces;
  }
  std::array<bool, 2> splits_terms() const override {
    return {product_.matrices[0][2].paired, product_.matrices[1][2].paired};
  }

  void multiply(const ExpertsPlan& plan) const override {
    plan.run_places == kShortRun ? multiply<ShortRun>(plan) : multiply<LongRun>(plan);
  }

 private:
  static PackedExperts pack(const TensorInfo& matrix, const Tensor& stored, int experts, char* to) {
    auto* row_scales = reinterpret_cast<float*>(to);
    char* data = to + stored.rows * sizeof(float);
    repack({&stored, 1}, false, data, row_scales);
    return {.data = data,
            .row_scales = row_scales,
            .type = matrix.type,
            .rows = static_cast<int>(matrix.rows / experts),
            .groups = static_cast<int>(matrix.columns / HalfRows::kGroup),
            .tile_units = divide_up<int>(stored.columns, kUnitColumns),
            .unit_bytes = visit_format(
                matrix.type, []<class Format>(Format) { return int{Format::kUnitBytes}; }),
            .paired = stored.rows != matrix.rows};
  }

  template <class Run>
  void multiply(const ExpertsPlan& plan) const {
    launch<Run, true>(plan, std::max(shape_.hidden, shape_.shared_hidden));
    launch<Run, false>(plan, plan.width);
  }

  template <class Run, bool kGated>
  void launch(const ExpertsPlan& plan, int rows) const {
    using Work = BlockWork<Run, kGated>;
    GroupedProduct product = product_;
    product.plan = plan;
    product.run_blocks = rows / (Work::kSlabs * kSlabRows);
    context_.launch(grouped_kernel<Run, kGated>,
                    {plan.run_count * product.run_blocks, kTileThreads, Work::kSharedBytes},
                    product);
  }

  Context& context_;
  ExpertsShape shape_;
  DeviceArray<char> data_;
  GroupedProduct product_{};
};

}  // namespace

std::unique_ptr<ExpertProducts> make_grouped_products(Context& context, const ExpertsSpec& spec) {
  return std::make_unique<GroupedProducts>(context, spec);
}

}  // namespace lockstep::cuda
