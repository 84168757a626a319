// What the sampler and the selector leave on the device for the steps of a drafter.
#pragma once

#include "backends/cuda/context.h"
#include "ops/sampler.h"

namespace lockstep::cuda {

struct Handover {
  DeviceArray<Verdict> verdicts;  // for each lane, in a step that has outputs
  DeviceArray<Token> drawn;       // for each output
  DeviceArray<Token> chosen;      // by Selector::choose_level(), for each of its lanes

  explicit Handover(const Capacity& capacity)
      : verdicts(capacity.slots), drawn(capacity.outputs), chosen(capacity.slots) {}

  static Handover& of(Context& context) { return context.shared<Handover>(context.capacity()); }
};

}  // namespace lockstep::cuda
