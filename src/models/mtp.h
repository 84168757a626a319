// A Qwen3.5 model's head for multi-token prediction: one more attention layer, which reads a
// position's final state beside the token that follows, and predicts the token after that.
#pragma once

#include "models/drafter.h"

namespace lockstep {

DrafterInfo describe_mtp(const Checkpoint& checkpoint, const Device& device, KvFormat kv);

std::unique_ptr<Drafter> load_mtp(const Checkpoint& checkpoint, KvFormat kv, Backend& backend,
                                  const Capacity& capacity, Model& target, const Sampler& sampler);

}  // namespace lockstep
