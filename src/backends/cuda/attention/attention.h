// The routes behind make_attention.
#pragma once

#include <cstddef>
#include <memory>

#include "backends/cuda/context.h"
#include "ops/attention.h"

namespace lockstep::cuda {

std::unique_ptr<Attention> make_portable_attention(Context& context, const AttentionSpec& spec);
std::unique_ptr<Attention> make_split_attention(Context& context, const AttentionSpec& spec);
// The split route for replies, and a kernel of its own for prompts.
std::unique_ptr<Attention> make_flash_attention(Context& context, const AttentionSpec& spec);

// An upper bound on the scratch memory that all layers of one shape share, for up to 128 heads.
size_t attention_scratch_bytes(const Capacity& capacity);

}  // namespace lockstep::cuda
