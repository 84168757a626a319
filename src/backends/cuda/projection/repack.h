#pragma once

#include <span>

#include "formats/tensor.h"

namespace lockstep::cuda {

// Uploads parts of one type, a few tiles at a time, and packs them on the device. Their rows follow
// one another, or alternate between two parts. `row_scales` gets a value for each row of each tile.
void repack(std::span<const Tensor> parts, bool interleaved, char* packed, float* row_scales);

}  // namespace lockstep::cuda
