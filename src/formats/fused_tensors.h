#pragma once

#include "formats/architectures.h"
#include "formats/contents.h"

namespace lockstep {

// Replaces each tensor that holds two matrices of one input, such as ffn_gate_up_exps or
// attn_qkv_gate, by those two.
void split_fused(const Architecture& architecture, Contents& contents);

}  // namespace lockstep
