// A read is five launches: the norms, with any write; down and inject, as one product; the SiLU;
// up; and the mix. The route "fused-streams" has products of its own, the second of which also
// mixes.
#include <map>
#include <string>

#include "backends/cuda/ops.h"
#include "backends/cuda/overlap.cuh"
#include "backends/cuda/projection/packed_matrix.cuh"
#include "backends/cuda/streams/read.cuh"

namespace lockstep::cuda {
namespace streams {
namespace {

constexpr int kThreads = 128;

// What happens to the streams before their norm. Without gates they become the branch, and without
// a branch they stay as they are.
struct Change {
  RowsView branch, gates;
};

// Up to a width of 4,096 each loop runs once, and a thread's values stay in its registers.
__global__ void __launch_bounds__(kMostStreamThreads)
    norm_kernel(Change change, RowsView streams, const float* gains, float epsilon, const int* rows,
                OperandView normed) {
  allow_next_kernel();
  const int row = blockIdx.y, width = streams.width / gridDim.x, first = blockIdx.x * width;
  const int own = 4 * threadIdx.x, stride = 4 * blockDim.x;
  if (row >= *rows) return await_previous_kernel();
  Four gain = four(gains + first + min(own, width - 4));
  await_previous_kernel();

  float* values = streams.row(row) + first;
  const bool starts = change.branch.data && !change.gates.data;
  const float gate = change.gates.data ? change.gates.row(row)[blockIdx.x] : 0;
  float squares = 0;
  Four kept{};
#pragma unroll 1
  for (int column = own; column < width; column += stride) {
    Four x = starts ? Four{} : four(values + column);
    if (change.branch.data) {
      const Four branch = four(change.branch.row(row) + column);
      const float weight = starts ? 1 : gated(2, __fdividef(gate, gridDim.x));
      for (int i = 0; i < 4; ++i) x.at[i] = fmaf(weight, branch.at[i], x.at[i]);
      four(values + column) = x;
    }
    for (const float value : x.at) squares = fmaf(value, value, squares);
    if (column == own) kept = x;
  }
  const float scale = rsqrtf(block_sum<kMostStreamThreads>(squares) / width + epsilon);
#pragma unroll 1
  for (int column = own; column < width; column += stride) {
    if (column != own) {
      kept = four(values + column);
      gain = four(gains + first + column);
    }
    for (int i = 0; i < 4; i += 2) {
      normed.store(row, first + column + i, kept.at[i] * scale * gain.at[i],
                   kept.at[i + 1] * scale * gain.at[i + 1]);
    }
  }
}

// A thread finishes one product of down, or of inject if there is one.
__global__ void activate_kernel(Products products, int count, const int* rows, OperandView low,
                                RowsView gates) {
  constexpr int kLoads = 12;  // in flight at once
  allow_next_kernel();
  const int row = blockIdx.y, index = blockIdx.x * blockDim.x + threadIdx.x;
  const bool real = row < *rows && index < products.first.width;
  await_previous_kernel();
  if (!real) return;
  float sum = 0;
  for (int first = 0; first < products.parts; first += kLoads) {
    float parts[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      parts[i] = first + i < products.parts ? products.row(first + i, row)[index] : 0;
    }
    for (const float part : parts) sum += part;
  }
  if (index < low.width) {
    low.store(row, index, gated(sum / count, sum / count));
  } else {
    gates.row(row)[index - low.width] = sum;
  }
}

// A block takes 64 columns of eight rows, which share the lines of an operand.
constexpr int kMixPairs = 32, kMixRows = 8;

__global__ void mix_kernel(RowsView mixing, OperandView normed, const int* rows, OperandView x) {
  allow_next_kernel();
  await_previous_kernel();
  const int row = blockIdx.y * kMixRows + threadIdx.y;
  const int column = 2 * (blockIdx.x * kMixPairs + threadIdx.x);
  if (row >= *rows || column >= x.width) return;
  const auto of_stream = [&](int stream) {
    return *reinterpret_cast<const float2*>(mixing.row(row) + stream * x.width + column);
  };
  mix(normed.width / x.width, normed, of_stream, row, column, x);
}

__global__ void average_kernel(RowsView streams, const int* rows, RowsView mean) {
  allow_next_kernel();
  await_previous_kernel();
  const int row = blockIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= *rows || column >= mean.width) return;
  float sum = 0;
  for (int i = column; i < streams.width; i += mean.width) sum += streams.row(row)[i];
  mean.row(row)[column] = sum / (streams.width / mean.width);
}

// All layers of one shape share it.
struct Scratch {
  Scratch(int rows, const StreamShape& shape)
      : normed(rows, shape.values()),
        low(rows, shape.rank),
        products(size_t(rows) *
                 std::max(shape.values(), fused_parts(shape) * (shape.rank + shape.count))) {}

  static Scratch& of(Context& context, const StreamShape& shape) {
    return context.shared<std::map<std::array<int, 3>, Scratch>>()
        .try_emplace({shape.count, shape.width, shape.rank}, context.capacity().rows, shape)
        .first->second;
  }

  DeviceOperand normed, low;
  DeviceArray<float> products;  // of down and inject, and then of up
};

class DeviceHyperConnection final : public HyperConnection {
 public:
  DeviceHyperConnection(Context& context, const HyperConnectionSpec& spec)
      : context_(context),
        shape_(spec.shape),
        outputs_(shape_.rank + (spec.inject ? shape_.count : 0)),
        gains_(spec.norm.gain),
        epsilon_(spec.norm.epsilon),
        scratch_(Scratch::of(context, shape_)) {
    std::vector<Tensor> down{spec.down};
    if (spec.inject) down.push_back(*spec.inject);
    const Routes& routes = context.routes();
    fused_ = routes.admits(Route::kFusedStreams) && fits_fused(shape_) && packs(routes, down) &&
             packs(routes, {&spec.up, 1});
    down_ = load(down);
    up_ = load({&spec.up, 1});
    if (fused_) route_.append(Routes::name(Route::kFusedStreams)).append(" + ");
    route_.append(down_->route());
  }

  std::string_view route() const override { return route_; }

  void start(const Step& /*step*/, const Rows& first, Streams streams, Operand& x) override {
    normalize({view(first)}, streams);
    finish(streams, x);
  }
  void run(const Step& step, const Rows& branch, Streams streams, Operand& x) override {
    write(step, branch, streams);
    finish(streams, x);
  }
  // A pass has few lone writes, so they take the kernel that also norms.
  void write(const Step& /*step*/, const Rows& branch, Streams streams) override {
    normalize({view(branch), view(streams.gates)}, streams);
  }
  void read(const Step& /*step*/, Streams streams, Operand& x) override {
    normalize({}, streams);
    finish(streams, x);
  }

  void average(const Step& /*step*/, const Rows& values, Rows& mean) override {
    context_.launch(average_kernel, thread_each(shape_.width), view(values), rows().live,
                    view(mean));
  }

 private:
  std::unique_ptr<Matrix> load(std::span<const Tensor> parts) const {
    if (!fused_) return load_matrix(context_, parts, Arithmetic::kSixteenBits);
    return std::make_unique<PackedMatrix>(context_, parts, PackedMatrix::Order::kStacked,
                                          Arithmetic::kSixteenBits);
  }
  static const PackedView& packed(const Matrix& matrix) {
    return static_cast<const PackedMatrix&>(matrix).view();
  }

  RowCount rows() const { return RowCount::rows(context_); }
  Grid thread_each(int width) const {
    return {dim3(divide_up(width, kThreads), rows().bound), kThreads};
  }

  void normalize(const Change& change, Streams streams) {
    context_.launch(norm_kernel, stream_grid(context_, shape_), change, view(streams.values),
                    gains_.data(), epsilon_, rows().live, scratch_.normed.view());
  }

  // The GEMM starts at a step's first row, so beside a prompt the replies are computed twice.
  void finish(Streams streams, Operand& out) {
    const OperandView x = view_to_fill(out);
    const OperandView& normed = scratch_.normed.view();
    const OperandView& low = scratch_.low.view();
    const auto products = [&](int parts) {
      return Products{
          {scratch_.products.data(), outputs_}, parts, size_t(context_.capacity().rows) * outputs_};
    };
    const auto activate = [&](const Products& from) {
      context_.launch(activate_kernel, thread_each(outputs_), from, shape_.count, rows().live, low,
                      view(streams.gates));
    };
    if (!fused_ || context_.bounds().prompts) {
      down_->multiply(normed, rows(), nullptr, products(1).first);
      activate(products(1));
      const RowsView mixing{scratch_.products.data(), shape_.values()};
      up_->multiply(low, rows(), nullptr, mixing);
      const dim3 blocks(divide_up(shape_.width, 2 * kMixPairs), divide_up(rows().bound, kMixRows));
      context_.launch(mix_kernel, {blocks, dim3(kMixPairs, kMixRows)}, mixing, normed, rows().live,
                      x);
    }
    if (!fused_) return;
    context_.for_replies([&] {
      const Products parts = products(fused_parts(shape_));
      launch_down(context_, packed(*down_), normed, parts);
      activate(parts);
      launch_up_and_mix(context_, packed(*up_), low, normed, x);
    });
  }

  Context& context_;
  StreamShape shape_;
  int outputs_;  // of down and inject
  DeviceArray<float> gains_;
  float epsilon_;
  Scratch& scratch_;
  bool fused_;
  std::unique_ptr<Matrix> down_, up_;
  std::string route_;
};

}  // namespace
}  // namespace streams

std::unique_ptr<HyperConnection> make_hyper_connection(Context& context,
                                                       const HyperConnectionSpec& spec) {
  return std::make_unique<streams::DeviceHyperConnection>(context, spec);
}

}  // namespace lockstep::cuda
