#include <algorithm>

#include "backends/cuda/block_sum.cuh"
#include "backends/cuda/drafter/slice.cuh"
#include "backends/cuda/ops.h"
#include "backends/cuda/overlap.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kGroup = OperandView::kGroup;
constexpr int kTapRows = 8;  // whose pieces lie side by side
constexpr int kTapGroups = 2;

// Threads: rows, slices, groups of `features`. Blocks: groups, rows.
__global__ void tap_kernel(const int* rows, RowsView residual, int offset, OperandView features) {
  allow_next_kernel();
  const int row = blockIdx.y * kTapRows + threadIdx.x;
  const int group = offset / kGroup + blockIdx.x * kTapGroups + threadIdx.z;
  const int first = group * kGroup - offset;  // in the residual
  const bool live = row < *rows;
  await_previous_kernel();
  if (!live) return;

  const auto load = [&](int column) {
    return *reinterpret_cast<const float4*>(residual.row(row) + column);
  };
  if (first >= 0 && first + kGroup <= residual.width) {
    Slice slice;
#pragma unroll
    for (int i = 0; i < 4; ++i) slice.quarters[i] = load(first + Slice::column(threadIdx.y, i));
    slice.store(features, row, group, threadIdx.y);
    return;
  }
  // The rest of this group belongs to another tap.
  for (int i = 0; i < 4; ++i) {
    const int column = first + Slice::column(threadIdx.y, i);
    if (column < 0 || column >= residual.width) continue;
    const float4 values = load(column);
    features.store(row, offset + column, values.x, values.y);
    features.store(row, offset + column + 2, values.z, values.w);
  }
}

class DeviceTap final : public Tap {
 public:
  explicit DeviceTap(Context& context) : context_(context) {}

  std::string_view route() const override { return kPortableRoute; }

  void run(const Step& /*step*/, const Rows& residual, int place, Operand& features) override {
    const int width = view(residual).width;
    const int offset = place * width;
    const int groups = divide_up(offset % kGroup + width, kGroup);
    context_.launch(
        tap_kernel,
        {dim3(divide_up(groups, kTapGroups), divide_up(context_.bounds().rows, kTapRows)),
         dim3(kTapRows, Slice::kPerGroup, kTapGroups)},
        &context_.step().counts->rows, view(residual), offset, view_to_fill(features));
  }

 private:
  Context& context_;
};

constexpr int kMostGatherThreads = 640;

__host__ __device__ int pieces_of(const OperandView& x) {
  return x.groups() * kGroup / Piece::kSize;
}

// One of the operands that make up a gathered row.
struct GatherPart {
  OperandView from;
  int offset;         // of its columns in the result
  const float* gain;  // null leaves it as it is
  float epsilon;

  struct Gains {
    float values[Piece::kSize];
  };

  __device__ Gains gains(int piece) const {
    Gains gains;
#pragma unroll
    for (int i = 0; i < Piece::kSize; ++i) {
      const int column = OperandView::column_at(piece * Piece::kSize + i);
      gains.values[i] = gain != nullptr && column < from.width ? gain[column] : 1;
    }
    return gains;
  }

  __device__ Piece load(int row, int piece) const {
    return piece < pieces_of(from) ? Piece::load(from, row, piece * Piece::kSize) : Piece{};
  }

  __device__ void store(const OperandView& out, int row, int piece, Piece values,
                        const Gains& gains, float factor) const {
    const int place = piece * Piece::kSize;
    const auto value = [&](int i) { return values.stored(i) * factor * gains.values[i]; };
    if (offset % kGroup == 0 && (place | (kGroup - 1)) < from.width) {
#pragma unroll
      for (int i = 0; i < Piece::kSize; i += 2) values.set_pair(i / 2, value(i), value(i + 1));
      values.store(out, row, offset + place);
      return;
    }
#pragma unroll
    for (int i = 0; i < Piece::kSize; ++i) {
      const int column = OperandView::column_at(place + i);
      if (column < from.width) out.store(row, offset + column, value(i));
    }
  }
};

__device__ float squares_of(const Piece& piece) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < Piece::kSize; ++i) sum += piece.stored(i) * piece.stored(i);
  return sum;
}

#if __CUDA_ARCH__ == 750
constexpr int kGatherBlocks = 1;  // a multiprocessor holds 1,024 threads
#else
constexpr int kGatherBlocks = 2;
#endif

// Blocks: rows, then x or the lead. A thread's first piece is usually its only one.
__global__ void __launch_bounds__(kMostGatherThreads, kGatherBlocks)
    gather_kernel(DeviceStep step, GatherPart x, GatherPart lead, OperandView out,
                  RowsView residual) {
  allow_next_kernel();
  const int row = blockIdx.x;
  const bool leads = blockIdx.y == 1;
  const GatherPart part = leads ? lead : x;
  const int source = row >= step.counts->rows ? -1 : leads ? row : step.sources[row];
  const GatherPart::Gains first_gains = part.gains(threadIdx.x);
  await_previous_kernel();
  if (source < 0) return;

  const int pieces = pieces_of(part.from);
  const Piece first = part.load(source, threadIdx.x);
  float factor = part.from.scale(source);
  if (part.gain != nullptr) {
    float squares = squares_of(first);
    for (int i = threadIdx.x + blockDim.x; i < pieces; i += blockDim.x) {
      squares += squares_of(part.load(source, i));
    }
    factor /= sqrtf(block_sum<kMostGatherThreads>(squares) / part.from.width * factor * factor +
                    part.epsilon);
  }
  part.store(out, row, threadIdx.x, first, first_gains, factor);
  for (int i = threadIdx.x + blockDim.x; i < pieces; i += blockDim.x) {
    part.store(out, row, i, part.load(source, i), part.gains(i), factor);
  }
  if (blockIdx.y + 1 < gridDim.y) return;
  for (int i = threadIdx.x; i < residual.width; i += blockDim.x) residual.row(row)[i] = 0;
}

class DeviceGather final : public Gather {
 public:
  DeviceGather(Context& context, const Norm& norm)
      : context_(context), gain_(norm.gain), epsilon_(norm.epsilon) {}

  std::string_view route() const override { return kPortableRoute; }

  void run(const Step& /*step*/, const Operand* lead, const Operand& x, Operand& out,
           Rows& residual) override {
    const GatherPart first{lead != nullptr ? view(*lead) : OperandView{}, 0, nullptr, 0};
    const GatherPart second{view(x), first.from.width, gain_.data(), epsilon_};
    const int threads = std::min(round_up(pieces_of(second.from), kAdders), kMostGatherThreads);
    context_.launch(gather_kernel,
                    {dim3(context_.bounds().rows, lead != nullptr ? 2 : 1), dim3(threads)},
                    context_.step(), second, first, view_to_fill(out), view(residual));
  }

 private:
  Context& context_;
  DeviceArray<float> gain_;
  float epsilon_;
};

}  // namespace

std::unique_ptr<Tap> make_tap(Context& context) { return std::make_unique<DeviceTap>(context); }

std::unique_ptr<Gather> make_gather(Context& context, const Norm& norm) {
  return std::make_unique<DeviceGather>(context, norm);
}

}  // namespace lockstep::cuda
