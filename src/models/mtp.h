// A Qwen3.5 model's head for multi-token prediction: one more attention layer, which reads a
// position's final state beside the token that follows, and predicts the token after that.
#pragma once

#include <string>

#include "models/drafter.h"
#include "models/layout.h"

namespace lockstep {

// The head's sizes and tensors. It is the block after the target's layers.
struct MtpLayout {
  MtpLayout(const Checkpoint& checkpoint, ModelConfig target);

  ModelConfig config;
  Layout layout;
  std::string token_norm, state_norm, join, final_norm;
  std::string table, head;  // empty where the target's serves
};

// Reads headers only. Fails unless the checkpoint has every tensor, in its shape.
MtpLayout mtp_layout(const Checkpoint& checkpoint);

DrafterInfo describe_mtp(const Checkpoint& checkpoint, const Device& device, KvFormat kv);

std::unique_ptr<Drafter> load_mtp(const Checkpoint& checkpoint, KvFormat kv, Backend& backend,
                                  const Capacity& capacity, Model& target, const Sampler& sampler);

}  // namespace lockstep
