#include "backends/cuda/context.h"

#include <array>
#include <utility>

#include "backends/cuda/step_tables.h"

namespace lockstep::cuda {
namespace {

size_t step_bytes(const Capacity& capacity) {
  return StepTables::bytes(capacity,
                           size_t(capacity.slots) * divide_up(capacity.context, kPageTokens));
}

}  // namespace

Context::Context(const Card& card, Routes routes, const Capacity& capacity)
    : card_(card),
      routes_(std::move(routes)),
      capacity_(capacity),
      overlap_(routes_.admits(Route::kOverlap)),
      staged_step_(step_bytes(capacity)),
      stored_step_(step_bytes(capacity)) {
  const StepTables stored(capacity, stored_step_.data());
  given_step_ = {stored.counts, stored.rows, stored.lanes, stored.outputs, stored.rest, nullptr};
}

void Context::upload(const Step& step) {
  const int pages = write_step(step, StepTables(capacity_, staged_step_.data()));
  check(cudaMemcpyAsync(stored_step_.data(), staged_step_.data(),
                        StepTables::bytes(capacity_, pages), cudaMemcpyHostToDevice, stream()),
        "copy a step");
  given_bounds_ = bounds_of(step, static_cast<int>(step.lanes.size()));
  given_prompts_ = prompts_of(step);
  reply_bounds_ = bounds_of(step, given_prompts_.first_lane);
}

void Context::begin_pass() {
  enter(given_step_, given_bounds_);
  launches_ = 0;
}

void Context::enter(const DeviceStep& step, const StepBounds& bounds) {
  step_ = step;
  bounds_ = bounds;
  ++steps_;
  first_of_step_ = true;
}

void Context::interlude(const Interlude& work) {
  on_interlude_(work);
  first_of_step_ = true;
}

void Context::queue_copy(Region to, std::span<const std::byte> from) {
  check(cudaMemcpyAsync(to.data(), from.data(), to.size(), cudaMemcpyDefault, stream()),
        "copy a slot's state");
  first_of_step_ = true;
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

  // A step's first kernel follows the writing of its tables, which kernels read without waiting.
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (!std::exchange(first_of_step_, false) && overlap_) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{
      grid.blocks, grid.threads,      static_cast<size_t>(grid.shared_bytes),
      stream(),    attributes.data(), count};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
  ++launches_;
}

}  // namespace lockstep::cuda
