// A block takes one group of an operand for eight rows, and a thread four columns of one row. The
// blocks are few, so that the next projection finds room to start beside them.
#include "backends/cuda/ops.h"
#include "backends/cuda/projection/residual.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kRows = 8;
constexpr int kColumns = 4;
constexpr int kRowThreads = OperandView::kGroup / kColumns;
constexpr int kUsualTaps = 2;

// One side of the convolution.
struct Side {
  BlockConvolutionShape shape;
  DeviceStep step;
  const float* base;      // [tap][channel]
  RowsView coefficients;  // from this side's first
};

__device__ int own_row() { return blockIdx.y * kRows + threadIdx.y; }
__device__ int own_column(int i) {
  return blockIdx.x * OperandView::kGroup + i * kRowThreads + threadIdx.x;
}

// What a thread multiplies by. It is zero, as are the inputs, for what lies outside the
// convolution.
template <int kTaps>
class Filter {
 public:
  using Values = float[kTaps][kColumns];

  // Reads only constants and the step.
  __device__ explicit Filter(const Side& side) : side_(side) {
    if (own_row() < side.step.counts->rows) {
      const int first_row = side.step.lanes[side.step.rows[own_row()].lane].first_row;
      taps_ = min(side.shape.taps, own_row() - first_row + 1);
    }
    load(base_, [&](int tap, int column) { return side.base[tap * side.shape.width + column]; });
#pragma unroll
    for (int i = 0; i < kColumns; ++i) groups_[i] = own_column(i) / side.shape.group_size;
  }

  __device__ bool live() const { return taps_ > 0; }
  __device__ bool has(int i) const { return live() && own_column(i) < side_.shape.width; }

  template <class Source>
  __device__ void load(Values& values, const Source& source) const {
    for_each(
        [&](int tap, int i) { values[tap][i] = has(tap, i) ? source(tap, own_column(i)) : 0; });
  }

  __device__ void load_coefficients(Values& values) const {
    const float* row = side_.coefficients.row(own_row());
    const int groups = side_.shape.groups();
    for_each(
        [&](int tap, int i) { values[tap][i] = has(tap, i) ? row[tap * groups + groups_[i]] : 0; });
  }

  __device__ void add(float (&sums)[kColumns], const Values& coefficients,
                      const Values& inputs) const {
    for_each([&](int tap, int i) {
      sums[i] = fmaf(base_[tap][i] + coefficients[tap][i], inputs[tap][i], sums[i]);
    });
  }

  __device__ bool has(int tap, int i) const { return tap < taps_ && has(i); }

  template <class Visit>
  __device__ static void for_each(const Visit& visit) {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) visit(tap, i);
    }
  }

 private:
  const Side& side_;
  int taps_ = 0;
  int groups_[kColumns];
  Values base_;
};

template <int kTaps>
__global__ void before_kernel(Side side, OperandView x, OperandView out) {
  constexpr int kEarlier = kTaps - 1;
  __shared__ float scales[kEarlier + kRows];
  allow_next_kernel();
  const Filter<kTaps> filter(side);
  const int scaled_row = blockIdx.y * kRows + threadIdx.x - kEarlier;
  const bool finds_scale = threadIdx.y == 0 && threadIdx.x < kEarlier + kRows && scaled_row >= 0 &&
                           scaled_row < side.step.counts->rows;
  await_previous_kernel();

  typename Filter<kTaps>::Values coefficients, inputs;
  filter.load_coefficients(coefficients);
  filter.load(inputs, [&](int tap, int column) {
    return __half2float(x.data[x.offset(own_row() - tap, OperandView::place_of(column))]);
  });
  if (finds_scale) scales[threadIdx.x] = x.scale(scaled_row);
  __syncthreads();
  filter.for_each([&](int tap, int i) {
    if (filter.has(tap, i)) inputs[tap][i] *= scales[kEarlier + threadIdx.y - tap];
  });
  float sums[kColumns] = {};
  filter.add(sums, coefficients, inputs);
#pragma unroll
  for (int i = 0; i < kColumns; ++i) {
    if (filter.has(i)) out.store(own_row(), own_column(i), sums[i]);
  }
}

template <int kTaps>
__global__ void after_kernel(Side side, RowsView u, ResidualTarget target) {
  __shared__ float squares[kRows][kRowThreads];
  allow_next_kernel();
  const Filter<kTaps> filter(side);
  float gains[kColumns];
#pragma unroll
  for (int i = 0; i < kColumns; ++i) gains[i] = filter.has(i) ? target.gain[own_column(i)] : 0;
  await_previous_kernel();

  float* residual = target.residual.row(own_row());
  float sums[kColumns];
#pragma unroll
  for (int i = 0; i < kColumns; ++i) sums[i] = filter.has(i) ? residual[own_column(i)] : 0;
  typename Filter<kTaps>::Values coefficients, inputs;
  filter.load_coefficients(coefficients);
  filter.load(inputs, [&](int tap, int column) { return u.row(own_row() - tap)[column]; });
  filter.add(sums, coefficients, inputs);

  float square = 0;
#pragma unroll
  for (int i = 0; i < kColumns; ++i) {
    square = fmaf(sums[i], sums[i], square);
    if (!filter.has(i)) continue;
    residual[own_column(i)] = sums[i];
    target.normed.store(own_row(), own_column(i), sums[i] * gains[i]);
  }
  squares[threadIdx.y][threadIdx.x] = square;
  __syncthreads();
  if (threadIdx.x > 0 || !filter.live()) return;
  for (int i = 1; i < kRowThreads; ++i) square += squares[threadIdx.y][i];
  target.normed.squares[blockIdx.x * target.normed.row_capacity + own_row()] = square;
}

template <int kTaps>
class DeviceBlockConvolution final : public BlockConvolution {
 public:
  DeviceBlockConvolution(Context& context, const BlockConvolutionSpec& spec)
      : context_(context), shape_(spec.shape), base_(spec.base), norm_(spec.norm) {}

  std::string_view route() const override { return kPortableRoute; }

  void before(const Step& /*step*/, const Operand& x, const Rows& coefficients,
              Operand& out) override {
    context_.launch(before_kernel<kTaps>, grid(), side(0, coefficients), view(x),
                    view_to_fill(out));
  }

  void after(const Step& /*step*/, const Rows& u, const Rows& coefficients, Rows& residual,
             Operand& normed) override {
    context_.launch(after_kernel<kTaps>, grid(), side(1, coefficients), view(u),
                    norm_.target(residual, normed));
  }

 private:
  Grid grid() const {
    return {dim3(divide_up(shape_.width, OperandView::kGroup),
                 divide_up(context_.bounds().rows, kRows)),
            dim3(kRowThreads, kRows)};
  }

  Side side(int index, const Rows& coefficients) const {
    const RowsView all = view(coefficients);
    const int first_tap = index * shape_.taps;
    return {shape_,
            context_.step(),
            base_.data() + first_tap * shape_.width,
            {all.data + first_tap * shape_.groups(), all.width}};
  }

  Context& context_;
  BlockConvolutionShape shape_;
  DeviceArray<float> base_;
  DeviceNorm norm_;
};

}  // namespace

std::unique_ptr<BlockConvolution> make_block_convolution(Context& context,
                                                         const BlockConvolutionSpec& spec) {
  if (spec.shape.taps <= kUsualTaps) {
    return std::make_unique<DeviceBlockConvolution<kUsualTaps>>(context, spec);
  }
  return std::make_unique<DeviceBlockConvolution<BlockConvolutionShape::kMaxTaps>>(context, spec);
}

}  // namespace lockstep::cuda
