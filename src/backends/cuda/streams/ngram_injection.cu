// Three launches, in which a block takes one stream of one row. U_s and Z_s are multiples of v and
// of gain x v, so the first leaves two numbers for each, and the others make any Z of the step from
// those.
#include "backends/cuda/activations.cuh"
#include "backends/cuda/ops.h"
#include "backends/cuda/overlap.cuh"
#include "backends/cuda/streams/stream_block.cuh"
#include "ops/ngram_history.h"

namespace lockstep::cuda {
namespace streams {
namespace {

constexpr int kTaps = NgramShape::kConvTaps;

struct NormView {
  const float* gain;
  float epsilon;
};

struct Factors {
  float u, z;
};

struct Injection {
  NormView key_norm, query_norm, conv_norm;
  const float* conv;
  int width, dilation;
  NgramHistory history;
  Factors* factors;  // [row][stream]
  DeviceStep step;
  LaneCut cut;  // of what is stored
  RowsView in, streams;
};

// Its columns count over all streams.
class StreamOfRow {
 public:
  __device__ explicit StreamOfRow(const Injection& op)
      : op_(op),
        lane_(op.step.lanes[op.step.rows[blockIdx.y].lane]),
        row_(blockIdx.y - lane_.first_row),
        first_(blockIdx.x * op.width) {}

  __device__ void measure() const {
    if (row_ == 0) op_.history.commit(lane_, first_ + threadIdx.x, first_ + op_.width, blockDim.x);
    float product = 0, keys = 0, queries = 0, values = 0;
    for_each_four([&](int column) {
      const Four key = four(op_.in.row(blockIdx.y) + column);
      const Four query = four(op_.streams.row(blockIdx.y) + column);
      const Four key_gain = four(op_.key_norm.gain + column);
      const Four query_gain = four(op_.query_norm.gain + column);
      const Four v = value(row_, column);
      for (int i = 0; i < 4; ++i) {
        product = fmaf(key.at[i] * key_gain.at[i], query.at[i] * query_gain.at[i], product);
        keys = fmaf(key.at[i], key.at[i], keys);
        queries = fmaf(query.at[i], query.at[i], queries);
        values = fmaf(v.at[i], v.at[i], values);
      }
    });
    for (float* sum : {&product, &keys, &queries, &values}) {
      *sum = block_sum<kMostStreamThreads>(*sum);
      __syncthreads();
    }
    if (threadIdx.x > 0) return;
    const float d =
        product * scale(keys, op_.key_norm) * scale(queries, op_.query_norm) * rsqrtf(op_.width);
    const float u = gated(1, d == 0 ? 0 : copysignf(sqrtf(fabsf(d) < 1e-6F ? 1e-6F : fabsf(d)), d));
    factors(row_) = {u, u * scale(u * u * values, op_.conv_norm)};
  }

  __device__ void add() const {
    for_each_four([&](int column) {
      Four taps[kTaps];
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        taps[tap] =
            z(NgramHistory::row_before(lane_, row_, (kTaps - 1 - tap) * op_.dilation), column);
      }
      const Four v = value(row_, column);
      Four x = four(op_.streams.row(blockIdx.y) + column);
      for (int i = 0; i < 4; ++i) {
        const Four weights = four(op_.conv + (column + i) * kTaps);
        float sum = 0;
        for (int tap = 0; tap < kTaps; ++tap) sum = fmaf(weights.at[tap], taps[tap].at[i], sum);
        x.at[i] += fmaf(factors(row_).u, v.at[i], gated(sum, sum));
      }
      four(op_.streams.row(blockIdx.y) + column) = x;
    });
  }

  __device__ void store() const {
    DeviceLane lane = lane_;
    lane.rows = op_.cut.rows_of(op_.step.rows[blockIdx.y].lane, lane.rows);
    float* to = row_ < lane.rows ? op_.history.place_of(lane, row_) : nullptr;
    if (to) for_each_four([&](int column) { four(to + column) = z(row_, column); });
  }

 private:
  template <class Visit>
  __device__ void for_each_four(const Visit& visit) const {
#pragma unroll 1
    for (int i = 4 * threadIdx.x; i < op_.width; i += 4 * blockDim.x) visit(first_ + i);
  }

  __device__ float scale(float squares, NormView norm) const {
    return rsqrtf(squares / op_.width + norm.epsilon);
  }

  // These take a row of the lane.
  __device__ Factors& factors(int row) const {
    return op_.factors[(lane_.first_row + row) * gridDim.x + blockIdx.x];
  }
  __device__ Four value(int row, int column) const {
    return four(op_.in.row(lane_.first_row + row) + op_.streams.width + column - first_);
  }
  __device__ Four z(int row, int column) const {
    if (lane_.position + row < 0) return {};
    if (row < 0) return four(op_.history.kept(lane_.slot, lane_.position + row) + column);
    const Four gain = four(op_.conv_norm.gain + column);
    Four values = value(row, column);
    for (int i = 0; i < 4; ++i) values.at[i] = values.at[i] * factors(row).z * gain.at[i];
    return values;
  }

  const Injection& op_;
  DeviceLane lane_;
  int row_, first_;
};

enum Stage { kMeasure, kAdd, kStore };

template <Stage kStage>
__global__ void __launch_bounds__(kMostStreamThreads)
    injection_kernel(const __grid_constant__ Injection op) {
  allow_next_kernel();
  if (blockIdx.y >= op.step.counts->rows) return await_previous_kernel();
  const StreamOfRow stream(op);
  await_previous_kernel();
  if constexpr (kStage == kMeasure) stream.measure();
  if constexpr (kStage == kAdd) stream.add();
  if constexpr (kStage == kStore) stream.store();
}

class DeviceNgramInjection final : public NgramInjection {
 public:
  DeviceNgramInjection(Context& context, const NgramInjectionSpec& spec)
      : context_(context),
        shape_(spec.streams),
        key_gain_(spec.key_norm.gain),
        query_gain_(spec.query_norm.gain),
        conv_gain_(spec.conv_norm.gain),
        conv_(spec.conv),
        factors_(size_t(context.capacity().rows) * shape_.count),
        op_{.key_norm = {key_gain_.data(), spec.key_norm.epsilon},
            .query_norm = {query_gain_.data(), spec.query_norm.epsilon},
            .conv_norm = {conv_gain_.data(), spec.conv_norm.epsilon},
            .conv = conv_.data(),
            .width = shape_.width,
            .dilation = spec.shape.length,
            .history = {spec.shape, shape_, context.capacity().drafts},
            .factors = factors_.data()},
        memory_(op_.history.size(context.capacity().slots)) {
    op_.history.place_at(memory_.data());
  }

  std::string_view route() const override { return kPortableRoute; }

  void run(const Step& /*step*/, const Rows& in, Rows& streams) override {
    op_.step = context_.step();
    op_.in = view(in);
    op_.streams = view(streams);
    launch<kMeasure>({});
    launch<kAdd>({});
    context_.for_each_snapshot([&](const Lane& lane, LaneCut cut, const Snapshot& snapshot) {
      const Region history = op_.history.region(lane.slot);
      launch<kStore>(cut);
      context_.queue_copy(snapshot.place_of(history), history);
    });
    launch<kStore>({});
  }

  void list_regions(int slot, std::vector<Region>& regions) const override {
    regions.push_back(op_.history.region(slot));
  }

 private:
  template <Stage kStage>
  void launch(LaneCut cut) {
    op_.cut = cut;
    context_.launch(injection_kernel<kStage>, stream_grid(context_, shape_), op_);
  }

  Context& context_;
  StreamShape shape_;
  DeviceArray<float> key_gain_, query_gain_, conv_gain_, conv_;
  DeviceArray<Factors> factors_;
  Injection op_;
  DeviceArray<float> memory_;
};

}  // namespace
}  // namespace streams

std::unique_ptr<NgramInjection> make_ngram_injection(Context& context,
                                                     const NgramInjectionSpec& spec) {
  return std::make_unique<streams::DeviceNgramInjection>(context, spec);
}

}  // namespace lockstep::cuda
