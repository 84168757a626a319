#pragma once

#include "formats/architectures.h"
#include "formats/contents.h"

namespace lockstep {

// Replaces each tensor that holds two by those two: ffn_gate_up_exps by ffn_gate_exps and
// ffn_up_exps, and indexer.qk_proj by indexer.q_proj and indexer.k_proj.
void split_fused(const Architecture& architecture, Contents& contents);

}  // namespace lockstep
