// DFlash and DFlash2: a few layers that guess a whole block of positions in one pass. They attend
// to keys and values that are projected from the target's hidden states.
#pragma once

#include "models/drafter.h"

namespace lockstep {

DrafterInfo describe_dflash(const Checkpoint& checkpoint, const ModelConfig& target,
                            const Device& device);

std::unique_ptr<Drafter> load_dflash(const Checkpoint& checkpoint, Backend& backend,
                                     const Capacity& capacity, Model& target,
                                     const Sampler& sampler);

}  // namespace lockstep
