#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "formats/tensor.h"

namespace lockstep {

// Whole blocks to the values that they hold, which for a rotated type are rotated.
void decode(DType type, std::span<const std::byte> blocks, std::span<float> values);
// The matrix that the tensor stands for, without any rotation or column scales.
std::vector<float> decode(const Tensor& tensor);

}  // namespace lockstep
