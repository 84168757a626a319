// What the ops of one Backend share: the card, the step on the device, and launching.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <typeindex>
#include <unordered_set>

#include "backends/cuda/device_step.h"
#include "backends/cuda/routes.h"
#include "backends/cuda/runtime.h"

namespace lockstep::cuda {

struct Grid {
  dim3 blocks;
  dim3 threads;
  int shared_bytes = 0;  // dynamic; may exceed 48 KB
  int cluster = 1;       // blocks along x that run together (sm_90)
};

class Context {
 public:
  Context(const Card& card, Routes routes, const Capacity& capacity);

  const Card& card() const { return card_; }
  const Routes& routes() const { return routes_; }
  const Capacity& capacity() const { return capacity_; }

  // Starts copying a step to the device. The step before must have ended, and this one must
  // last until it has run.
  void upload(const Step& step);
  const DeviceStep& given_step() const { return given_step_; }
  const StepBounds& given_bounds() const { return given_bounds_; }

  // The step that ops run for: at first the one that was uploaded, and then any derived from it.
  void begin_pass();
  void enter(const DeviceStep& step, const StepBounds& bounds);
  const DeviceStep& step() const { return step_; }
  const StepBounds& bounds() const { return bounds_; }
  // How many have been entered, so that what the host notes during one can expire with it.
  uint64_t steps() const { return steps_; }

  // For an op with two arithmetics. A derived step has no prompts.
  Prompts prompts() const { return bounds_.prompts ? given_prompts_ : Prompts{}; }
  // Calls `work` with step() and bounds() cut short to the lanes before prompts(), if there are
  // any.
  template <class Work>
  void for_replies(const Work& work) {
    if (!bounds_.prompts) return work();
    if (given_prompts_.first_lane == 0) return;
    ++step_.counts;
    bounds_ = reply_bounds_;
    work();
    step_ = given_step_;
    bounds_ = given_bounds_;
  }

  // Calls work(lane, cut, snapshot) for each snapshot of the given step, in order. The committed
  // step has the same lanes, so this serves there too.
  template <class Work>
  void for_each_snapshot(const Work& work) const {
    int index = given_prompts_.first_lane;
    for (const Lane& lane : given_prompts_.lanes) {
      for (const Snapshot& snapshot : lane.snapshots)
        work(lane, LaneCut{index, snapshot.rows}, snapshot);
      ++index;
    }
  }
  // Copies between the launches before it and those after it.
  void queue_copy(Region to, std::span<const std::byte> from);

  // Every thread of every kernel launched here must call await_previous_kernel() before it reads
  // what an earlier kernel of the step wrote, writes anything, or ends its block.
  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), const Grid& grid,
              std::type_identity_t<Parameters>... arguments) {
    void* pointers[] = {&arguments...};
    launch_erased(reinterpret_cast<const void*>(kernel), grid, pointers);
  }

  // Has the host do `work` in the middle of a pass, while the device runs what has been launched.
  // What it queues on the stream ends before the next kernel starts. In a replay it is called again
  // with the new step, so it may hold nothing of this one.
  using Interlude = std::function<void(const Step&)>;
  void interlude(const Interlude& work);
  // For the Program, which runs or records them.
  void on_interlude(std::function<void(const Interlude&)> handler) {
    on_interlude_ = std::move(handler);
  }

  int launches() const { return launches_; }
  void set_launches(int launches) { launches_ = launches; }

  // The one T of this context, for scratch memory that the layers take turns to use. It is made
  // from the first caller's arguments. Call it while making an op, not while running one.
  template <class T, class... Arguments>
  T& shared(const Arguments&... arguments) {
    std::shared_ptr<void>& found = shared_[typeid(T)];
    if (!found) found = std::make_shared<T>(arguments...);
    return *static_cast<T*>(found.get());
  }

 private:
  void launch_erased(const void* kernel, const Grid& grid, void** arguments);

  Card card_;
  Routes routes_;
  Capacity capacity_;
  bool overlap_;
  PinnedArray<std::byte> staged_step_;
  DeviceArray<std::byte> stored_step_;
  DeviceStep given_step_;
  StepBounds given_bounds_;
  Prompts given_prompts_;
  StepBounds reply_bounds_;
  DeviceStep step_{};
  StepBounds bounds_;
  uint64_t steps_ = 0;
  bool first_of_step_ = true;
  int launches_ = 0;
  std::function<void(const Interlude&)> on_interlude_;
  std::unordered_set<const void*> prepared_;  // kernels whose attributes are set
  std::map<std::type_index, std::shared_ptr<void>> shared_;
};

}  // namespace lockstep::cuda
