// Ops to run on a rig, in shapes that the tuned routes admit.
#pragma once

#include "doctor/rig.h"

namespace lockstep::doctor {

// Plain, gated and residual ones, each from an input of its own.
void projections(Rig& rig);
// With the columns of the 27B, for a few rows.
void wide_projections(Rig& rig);
void experts(Rig& rig);
void gated_delta(Rig& rig);
void streams(Rig& rig);
void attention(Rig& rig);
void sparse_attention(Rig& rig);
void block_attention(Rig& rig);
// All of the above but the wide projections.
void every_op(Rig& rig);

// The layers of a hybrid model with rotated weights, in which each op reads what the last wrote.
// Rounding errors grow along it, so it suits only routes that promise equal bits.
void layers(Rig& rig);

}  // namespace lockstep::doctor
