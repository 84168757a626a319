#pragma once

#include <memory>

#include "backends/cuda/context.h"
#include "ops/attention.h"

namespace lockstep::cuda {

// The split route for replies, and DeviceOptions::attention_sidecar for prompts. Null if there is
// none, or if it cannot serve.
std::unique_ptr<Attention> make_sidecar_attention(Context& context, const AttentionSpec& spec);

}  // namespace lockstep::cuda
