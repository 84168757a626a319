// A device whose steps can be profiled. It wraps every op of another, so models, the engine and
// kernels know nothing of it, and without it there is no cost.
#pragma once

#include <functional>
#include <memory>

#include "engine/profile/recorder.h"
#include "ops/wrappers.h"

namespace lockstep::profile {

class ProfiledDevice final : public WrappedDevice {
 public:
  using WrappedDevice::WrappedDevice;

  // The result may make one Sampler and one Program.
  std::unique_ptr<Backend> open(const Capacity& capacity) override;

  // As Recorder::record(), on the back end that was opened last. It must still be open.
  Timeline record(int depth, const std::function<void()>& work) {
    return recorder_->record(depth, work);
  }

 private:
  Recorder* recorder_ = nullptr;
};

}  // namespace lockstep::profile
