// Each derived step is one launch, in which a block writes what one of the given lanes becomes.
#include "backends/cuda/handover.h"
#include "backends/cuda/ops.h"
#include "backends/cuda/overlap.cuh"
#include "backends/cuda/profiler/ranges.h"
#include "backends/cuda/step_tables.h"

namespace lockstep::cuda {
namespace {

constexpr int kThreads = 128;

// A lane of the given step, and what the sampler made of it.
struct Outcome {
  DeviceLane lane;
  Verdict verdict;

  __device__ int committed_rows() const {
    return lane.replying ? 1 + __popc(verdict.accepted) : lane.rows;
  }
  __device__ int anchor_position() const { return lane.position + committed_rows(); }
  // The step's row that holds the i-th of those.
  __device__ int source(int i) const {
    if (!lane.replying) return lane.first_row + i;
    RowSet rest = verdict.accepted | 1;
    for (; i > 0; --i) rest &= rest - 1;
    return lane.first_row + __ffs(rest) - 1;
  }
};

struct Given {
  DeviceStep step;
  const Verdict* verdicts;
  const Token* drawn;

  __device__ Outcome outcome(int index) const {
    const DeviceLane lane = step.lanes[index];
    return {lane, lane.outputs > 0 ? verdicts[index] : Verdict{}};
  }
  __device__ Token last_token(const Outcome& of) const {
    return of.verdict.output >= 0 ? drawn[of.verdict.output] : of.lane.next;
  }
};

struct NewRow {
  Token token;
  int source;
};

// Each shape says what a lane becomes. The last outputs() rows have an output, whose position lies
// kAhead beyond the row's.
struct Committed {
  static constexpr int kAhead = 0;

  __device__ int rows(const Outcome& of) const { return of.committed_rows(); }
  __device__ int outputs(const Outcome& /*of*/) const { return 0; }
  __device__ int position(const Outcome& of) const { return of.lane.position; }
  __device__ NewRow row(const Given& given, const Outcome& of, int /*lane*/, int i) const {
    const bool last = i + 1 == rows(of);
    return {last ? given.last_token(of) : given.step.rows[of.source(i + 1)].token, of.source(i)};
  }
};

struct Block {
  static constexpr int kAhead = 0;
  int masks;
  Token mask;

  __device__ int rows(const Outcome& of) const { return of.lane.looks_ahead ? 1 + masks : 0; }
  __device__ int outputs(const Outcome& of) const { return of.lane.looks_ahead ? masks : 0; }
  __device__ int position(const Outcome& of) const { return of.anchor_position(); }
  __device__ NewRow row(const Given& given, const Outcome& of, int /*lane*/, int i) const {
    return {i == 0 ? given.last_token(of) : mask, 0};
  }
};

struct Single {
  static constexpr int kAhead = 2;
  int level;
  const Token* chosen;

  __device__ int rows(const Outcome& of) const { return of.lane.looks_ahead ? 1 : 0; }
  __device__ int outputs(const Outcome& of) const { return rows(of); }
  __device__ int position(const Outcome& of) const { return of.anchor_position() - 1 + level; }
  __device__ NewRow row(const Given& given, const Outcome& of, int lane, int /*i*/) const {
    if (level > 0) return {chosen[lane], lane};
    return {given.last_token(of), of.source(of.committed_rows() - 1)};
  }
};

// What the lanes before this block's take of the tables.
template <class Shape>
__device__ StepCounts counts_before(const Shape& shape, const Given& given) {
  __shared__ StepCounts sum;
  if (threadIdx.x == 0) sum = {};
  __syncthreads();
  for (int index = threadIdx.x; index < blockIdx.x; index += kThreads) {
    const Outcome earlier = given.outcome(index);
    atomicAdd(&sum.rows, shape.rows(earlier));
    atomicAdd(&sum.lanes, shape.rows(earlier) > 0 ? 1 : 0);
    atomicAdd(&sum.outputs, shape.outputs(earlier));
  }
  __syncthreads();
  return sum;
}

template <class Shape>
__global__ void derive_kernel(Shape shape, Given given, StepTables to) {
  const int lanes = given.step.counts->lanes;
  await_previous_kernel();
  if (blockIdx.x >= lanes) return;
  const Outcome of = given.outcome(blockIdx.x);
  const StepCounts first = counts_before(shape, given);
  const int rows = shape.rows(of), outputs = shape.outputs(of), position = shape.position(of);

  if (threadIdx.x == 0 && blockIdx.x + 1 == lanes) {
    *to.counts = {first.rows + rows, first.lanes + (rows > 0 ? 1 : 0), first.outputs + outputs};
  }
  if (threadIdx.x == 0 && rows > 0) {
    to.lanes[first.lanes] = {.slot = of.lane.slot,
                             .position = position,
                             .first_row = first.rows,
                             .rows = rows,
                             .first_page = of.lane.first_page,
                             .first_output = first.outputs,
                             .outputs = outputs};
  }
  for (int i = threadIdx.x; i < rows; i += kThreads) {
    const NewRow row = shape.row(given, of, first.lanes, i);
    to.rows[first.rows + i] = {row.token, first.lanes, position + i, of.lane.first_page};
    to.rest[first.rows + i] = row.source;
    if (const int output = i - (rows - outputs); output >= 0) {
      to.outputs[first.outputs + output] = {first.rows + i, of.lane.slot,
                                            position + i + Shape::kAhead};
    }
  }
}

class DeviceDraftSteps final : public DraftSteps {
 public:
  explicit DeviceDraftSteps(Context& context)
      : context_(context),
        handover_(Handover::of(context)),
        memory_(StepTables::bytes(context.capacity(), context.capacity().rows)),
        tables_(context.capacity(), memory_.data()) {}

  std::string_view route() const override { return kPortableRoute; }

  const Step& committed(const Step& /*step*/) override {
    const StepBounds& given = context_.given_bounds();
    return derive("commit", Committed{},
                  {.rows = given.rows, .lanes = given.lanes, .single_rows = given.single_rows});
  }

  const Step& block(const Step& step, Token mask) override {
    return derive("draft", Block{step.lookahead, mask}, ahead(1 + step.lookahead, step.lookahead));
  }

  const Step& single(const Step& /*step*/, int level) override {
    return derive("draft", Single{level, handover_.chosen.data()}, ahead(1, 1));
  }

 private:
  // For so many rows and outputs in each lane that looks ahead.
  StepBounds ahead(int rows, int outputs) const {
    const StepBounds& given = context_.given_bounds();
    return {.rows = StepBounds::of_rows(given.lanes_ahead * rows),
            .lanes = StepBounds::of_lanes(given.lanes_ahead),
            .outputs = StepBounds::of_rows(given.lanes_ahead * outputs),
            .single_rows = rows == 1,
            .lookahead = given.lookahead,
            .lanes_ahead = given.lanes_ahead};
  }

  template <class Shape>
  const Step& derive(const char* phase, const Shape& shape, const StepBounds& bounds) {
    NamedRange::go_on_as(phase);
    const Given given{context_.given_step(), handover_.verdicts.data(), handover_.drawn.data()};
    context_.launch(derive_kernel<Shape>, {dim3(context_.given_bounds().lanes), kThreads}, shape,
                    given, tables_);
    context_.enter({tables_.counts, tables_.rows, tables_.lanes, tables_.outputs, given.step.pages,
                    tables_.rest},
                   bounds);
    return unfilled_;
  }

  Context& context_;
  Handover& handover_;
  DeviceArray<std::byte> memory_;
  StepTables tables_;
  Step unfilled_;
};

}  // namespace

std::unique_ptr<DraftSteps> make_draft_steps(Context& context, const Sampler& /*sampler*/,
                                             const Selector& /*selector*/) {
  return std::make_unique<DeviceDraftSteps>(context);
}

}  // namespace lockstep::cuda
