#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "formats/tensor.h"

namespace lockstep {

// Whole blocks to their values.
void decode(DType type, std::span<const std::byte> blocks, std::span<float> values);
std::vector<float> decode(const Tensor& tensor);

}  // namespace lockstep
