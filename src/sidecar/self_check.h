#pragma once

#include "sidecar/session.h"

namespace lockstep::sidecar {

// Compares a causal call and a whole one with FP64, and fails with the first difference.
void self_check(Session& session, Memory& memory);

}  // namespace lockstep::sidecar
