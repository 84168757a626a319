// The host gathers a step's rows into pinned memory while the device runs what came before, and a
// kernel reads them from there.
#include "backends/cuda/activations.cuh"
#include "backends/cuda/ops.h"
#include "backends/cuda/overlap.cuh"
#include "ops/ngram_gatherer.h"

namespace lockstep::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void fetch_kernel(RowsView gathered, const int* rows, OperandView out) {
  allow_next_kernel();
  await_previous_kernel();
  const int row = blockIdx.y, column = blockIdx.x * kThreads + threadIdx.x;
  if (row < *rows && column < out.width) out.store(row, column, gathered.row(row)[column]);
}

class DeviceNgramLookup final : public NgramLookup {
 public:
  DeviceNgramLookup(Context& context, const NgramLookupSpec& spec)
      : context_(context),
        width_(spec.shape.width()),
        gatherer_(spec, context.capacity()),
        pool_(context.routes().options().threads),
        gathered_(size_t(context.capacity().rows) * width_) {}

  std::string_view route() const override { return kPortableRoute; }

  void run(const Step& /*step*/, Operand& out) override {
    context_.interlude(
        [this](const Step& step) { gatherer_.gather(step, pool_, gathered_.data(), width_); });
    context_.for_each_snapshot([&](const Lane& lane, LaneCut cut, const Snapshot& snapshot) {
      context_.queue_copy(snapshot.place_of(gatherer_.region(lane.slot)),
                          gatherer_.region_after(lane.first_row + cut.rows - 1));
    });
    context_.launch(fetch_kernel,
                    {dim3(divide_up(width_, kThreads), context_.bounds().rows), kThreads},
                    {gathered_.data(), width_}, &context_.step().counts->rows, view_to_fill(out));
  }

  void list_regions(int slot, std::vector<Region>& regions) const override {
    regions.push_back(gatherer_.region(slot));
  }

 private:
  Context& context_;
  int width_;
  NgramGatherer gatherer_;
  ThreadPool pool_;
  PinnedArray<float> gathered_;
};

}  // namespace

std::unique_ptr<NgramLookup> make_ngram_lookup(Context& context, const NgramLookupSpec& spec) {
  return std::make_unique<DeviceNgramLookup>(context, spec);
}

}  // namespace lockstep::cuda
