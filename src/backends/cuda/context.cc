#include "backends/cuda/context.h"

#include <algorithm>
#include <bit>

namespace lockstep::cuda {
namespace {

// Where the tables of a DeviceStep lie in one buffer. The pages come last, so that a single copy
// takes only those in use.
struct StepLayout {
  size_t rows, lanes, outputs, pages, size;

  explicit StepLayout(const Capacity& capacity)
      : rows(16),
        lanes(rows + row_bound(capacity.rows) * sizeof(DeviceRow)),
        outputs(lanes + round_up<size_t>(lane_bound(capacity.slots) * sizeof(DeviceLane), 16)),
        pages(outputs + row_bound(capacity.outputs) * sizeof(Output)),
        size(pages + sizeof(int32_t) * capacity.slots * divide_up(capacity.context, kPageTokens)) {}

  static int lane_bound(int lanes) { return std::bit_ceil<unsigned>(lanes); }
  static int row_bound(int rows) {
    return rows == 0 || rows > 128 ? round_up(rows, 128) : std::bit_ceil<unsigned>(rows);
  }
};

template <class T>
T* at(std::byte* buffer, size_t offset) {
  return reinterpret_cast<T*>(buffer + offset);
}

}  // namespace

Context::Context(const Card& card, Routes routes, const Capacity& capacity)
    : card_(card),
      routes_(std::move(routes)),
      capacity_(capacity),
      overlap_(routes_.admits(Route::kOverlap)),
      staged_step_(StepLayout(capacity).size),
      stored_step_(StepLayout(capacity).size) {
  const StepLayout layout(capacity);
  std::byte* stored = stored_step_.data();
  step_ = {at<StepCounts>(stored, 0), at<DeviceRow>(stored, layout.rows),
           at<DeviceLane>(stored, layout.lanes), at<Output>(stored, layout.outputs),
           at<int32_t>(stored, layout.pages)};
}

void Context::begin(const Step& step) {
  const StepLayout layout(capacity_);
  const StepCounts counts{step.rows(), static_cast<int>(step.lanes.size()),
                          static_cast<int>(step.outputs.size())};
  std::byte* staged = staged_step_.data();
  *at<StepCounts>(staged, 0) = counts;
  int pages = 0;
  for (int index = 0; index < counts.lanes; ++index) {
    const Lane& lane = step.lanes[index];
    at<DeviceLane>(staged, layout.lanes)[index] = {lane.slot, lane.position, lane.first_row,
                                                   lane.rows, pages};
    for (int i = 0; i < lane.rows; ++i) {
      const int row = lane.first_row + i;
      at<DeviceRow>(staged, layout.rows)[row] = {step.tokens[row], index, lane.position + i, pages};
    }
    const int used =
        std::min<int>(lane.pages.size(), divide_up(lane.position + lane.rows, kPageTokens));
    std::copy_n(lane.pages.begin(), used, at<int32_t>(staged, layout.pages) + pages);
    pages += used;
  }
  std::ranges::copy(step.outputs, at<Output>(staged, layout.outputs));
  check(cudaMemcpyAsync(stored_step_.data(), staged, layout.pages + pages * sizeof(int32_t),
                        cudaMemcpyHostToDevice, stream()),
        "copy a step");
  bounds_ = {StepLayout::row_bound(counts.rows), StepLayout::lane_bound(counts.lanes),
             StepLayout::row_bound(counts.outputs), counts.rows == counts.lanes};
  launches_ = 0;
}

void Context::launch_erased(const void* kernel, const Grid& grid, void** arguments) {
  if (prepared_.insert(kernel).second) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               card_.shared_bytes - static_cast<int>(attributes.sharedSizeBytes)),
          "give a kernel shared memory");
    // Two kernels share a multiprocessor only if they divide its L1 and shared memory alike.
    if (overlap_) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                 cudaSharedmemCarveoutMaxShared),
            "give a kernel shared memory");
    }
  }

  // The first kernel follows the step's copy, which kernels read without waiting.
  cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid.blocks, grid.threads, static_cast<size_t>(grid.shared_bytes),
                                  stream(),    &overlap,     overlap_ && launches_ > 0 ? 1U : 0U};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
  ++launches_;
}

}  // namespace lockstep::cuda
