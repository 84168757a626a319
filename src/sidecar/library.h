// Loads an attention sidecar.
#pragma once

#include <span>
#include <string>

#include "sidecar/abi.h"

namespace lockstep::sidecar {

using Shape = LockstepSidecarShape;

// Fails with the cause unless the file is a sidecar of our ABI. It is never unloaded.
const LockstepSidecar& load_library(const std::string& path);

std::span<const Shape> advertised_shapes(const LockstepSidecar& library);
bool same_shape(const Shape& a, const Shape& b);
// Fails, naming the shapes that it has, unless it has this one.
void check_advertised(const LockstepSidecar& library, const Shape& shape);

}  // namespace lockstep::sidecar
