// A mark is a kernel of one thread. An event would do, but would split a graph's chain of kernels.
#include <cuda/std/chrono>

#include "backends/cuda/ops.h"
#include "backends/cuda/overlap.cuh"

namespace lockstep::cuda {
namespace {

__global__ void mark_kernel(int64_t* nanoseconds) {
  namespace chrono = ::cuda::std::chrono;
  allow_next_kernel();
  await_previous_kernel();
  *nanoseconds =
      chrono::duration_cast<chrono::nanoseconds>(chrono::system_clock::now().time_since_epoch())
          .count();
}

class DeviceClock final : public Clock {
 public:
  explicit DeviceClock(Context& context) : context_(context), marks_(kMarks) {}

  std::string_view route() const override { return kPortableRoute; }
  void mark(int index) override { context_.launch(mark_kernel, {1, 1}, marks_.data() + index); }
  double seconds(int from, int to) const override {
    return 1e-9 * double(marks_.data()[to] - marks_.data()[from]);
  }

 private:
  Context& context_;
  PinnedArray<int64_t> marks_;
};

}  // namespace

std::unique_ptr<Clock> make_clock(Context& context) {
  return std::make_unique<DeviceClock>(context);
}

}  // namespace lockstep::cuda
