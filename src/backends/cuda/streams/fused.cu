// The route "fused-streams", for replies. The GEMM would leave most of the card idle on `down`,
// which has three tiles, and pad `up` by more than half. Here each warp keeps a piece of the same
// packed weights in registers, which it fetches and converts while the kernels before it run. Rows
// then pass 16 at a time, and the warps' sums are added in order.
#include "backends/cuda/overlap.cuh"
#include "backends/cuda/projection/packed_group.cuh"
#include "backends/cuda/projection/packed_matrix.cuh"
#include "backends/cuda/streams/read.cuh"

namespace lockstep::cuda::streams {
namespace {

constexpr int kDownWarps = 8, kMostUpWarps = 16;

#if __CUDA_ARCH__ >= 800
constexpr int kBatch = 16;
constexpr int kSlabPairs = kSlabRows / 2;

// For each row of a batch, its products with a slab. The spare pairs spread it over the banks.
using PieceSums = float2[kBatch][kSlabPairs + 2];

// A slab of 16 rows, in one group of an operand's columns.
class Piece {
 public:
  __device__ Piece(const PackedView& weights, int slab, int group) : group_(group) {
    const int tile = slab / kTileWarps;
    const int thread = slab % kTileWarps * kWarpSize + lane();
    const Segment& segment = weights.segment_of(tile);
    const size_t tile_bytes = size_t(weights.tile_units) * segment.unit_bytes();
    scales_ = reinterpret_cast<const float2*>(weights.row_scales)[slab * kSlabPairs + lane() / 4];
    convert_group(segment.type, segment.data + (tile - segment.first_tile) * tile_bytes, group,
                  thread, [&](int step, const uint32_t(&a)[4]) {
                    for (int i = 0; i < 4; ++i) a_[step][i] = a[i];
                  });
  }

  // For the rows from `first` on, a multiple of kBatch.
  __device__ void multiply(const OperandView& x, int first, int live, PieceSums& out) const {
#pragma unroll
    for (int eight = 0; eight < kBatch; eight += 8) {
      if (first + eight >= live) break;
      const auto* words = reinterpret_cast<const uint32_t*>(
          x.data + x.offset(first + eight, group_ * OperandView::kGroup));
      const bool real = first + eight + lane() / 4 < live;
      uint32_t b[2 * kGroupSteps];
#pragma unroll
      for (int i = 0; i < 2 * kGroupSteps; ++i) b[i] = real ? words[i * kWarpSize + lane()] : 0;
      float sums[4] = {};
#pragma unroll
      for (int step = 0; step < kGroupSteps; ++step)
        warp_mma(sums, a_[step], b[2 * step], b[2 * step + 1]);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        out[eight + lane() % 4 * 2 + i][lane() / 4] = {sums[i] * scales_.x * x.unit,
                                                       sums[2 + i] * scales_.y * x.unit};
      }
    }
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  uint32_t a_[kGroupSteps][4]{};
  float2 scales_;
  int group_;
};

// Calls finish(row, pair, sum) for each row, and each pair of a slab's outputs. sum(first, count)
// adds up what so many of the block's warps have for them.
template <int kWarps, class Finish>
__device__ void multiply_rows(const Piece& piece, const OperandView& x, int live,
                              const Finish& finish) {
  __shared__ PieceSums sums[kWarps];
#pragma unroll 1
  for (int first = 0; first < live; first += kBatch) {
    if (first > 0) __syncthreads();
    piece.multiply(x, first, live, sums[threadIdx.x / kWarpSize]);
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < min(kBatch, live - first) * kSlabPairs; i += blockDim.x) {
      const int row = i / kSlabPairs, pair = i % kSlabPairs;
      finish(first + row, pair, [&](int first_warp, int warps) {
        float2 sum{};
#pragma unroll 1
        for (int warp = first_warp; warp < first_warp + warps; ++warp) {
          sum = {sum.x + sums[warp][row][pair].x, sum.y + sums[warp][row][pair].y};
        }
        return sum;
      });
    }
  }
}
#endif

// A block takes a slab (x) over a run of groups (y), which gives one part of its products.
__global__ void __launch_bounds__(kDownWarps* kWarpSize, 4)
    down_kernel(const __grid_constant__ PackedView weights, OperandView normed, const int* rows,
                Products out) {
#if __CUDA_ARCH__ >= 800
  allow_next_kernel();
  const int first_group = blockIdx.y * kDownWarps;
  const int warps = min(kDownWarps, normed.groups() - first_group);
  const Segment& segment = weights.segment_of(blockIdx.x / kTileWarps);
  const int first = blockIdx.x * kSlabRows - segment.first_tile * kTileRows;
  if (first >= segment.outputs) return await_previous_kernel();
  const Piece piece(weights, blockIdx.x,
                    first_group + min(int(threadIdx.x) / kWarpSize, warps - 1));
  const int live = *rows;
  await_previous_kernel();
  multiply_rows<kDownWarps>(piece, normed, live, [&](int row, int pair, const auto& sum) {
    const float2 product = sum(0, warps);
    const int output = first + 2 * pair;
    float* to = out.row(blockIdx.y, row) + segment.first_output + output;
    if (output < segment.outputs) to[0] = product.x;
    if (output + 1 < segment.outputs) to[1] = product.y;
  });
#endif
}

// A block takes 16 columns of x, with a warp for each stream and each group of the rank. The
// blocks fill the multiprocessors unevenly, so they let no kernel start early: a GEMM would put two
// blocks on some.
__global__ void __launch_bounds__(kMostUpWarps* kWarpSize, 2)
    up_kernel(const __grid_constant__ PackedView weights, OperandView low, OperandView normed,
              int count, const int* rows, OperandView x) {
#if __CUDA_ARCH__ >= 800
  const int warp = threadIdx.x / kWarpSize, groups = low.groups();
  const Piece piece(weights, warp / groups * gridDim.x + blockIdx.x, warp % groups);
  const int live = *rows;
  await_previous_kernel();
  multiply_rows<kMostUpWarps>(piece, low, live, [&](int row, int pair, const auto& sum) {
    const auto mixing = [&](int stream) { return sum(stream * groups, groups); };
    mix(count, normed, mixing, row, blockIdx.x * kSlabRows + 2 * pair, x);
  });
#endif
}

}  // namespace

bool fits_fused(const StreamShape& shape) {
  return shape.count * divide_up(shape.rank, OperandView::kGroup) <= kMostUpWarps;
}

int fused_parts(const StreamShape& shape) {
  return divide_up(shape.values(), kDownWarps * OperandView::kGroup);
}

void launch_down(Context& context, const PackedView& weights, const OperandView& normed,
                 const Products& out) {
  int slabs = 0;
  for (const Segment& segment : weights.segments) {
    slabs =
        std::max(slabs, segment.first_tile * kTileWarps + divide_up(segment.outputs, kSlabRows));
  }
  context.launch(down_kernel, {dim3(slabs, out.parts), kDownWarps * kWarpSize}, weights, normed,
                 RowCount::rows(context).live, out);
}

void launch_up_and_mix(Context& context, const PackedView& weights, const OperandView& low,
                       const OperandView& normed, const OperandView& x) {
  const int count = normed.width / x.width;
  context.launch(up_kernel, {dim3(x.width / kSlabRows), dim3(count * low.groups() * kWarpSize)},
                 weights, low, normed, count, RowCount::rows(context).live, x);
}

}  // namespace lockstep::cuda::streams
