#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "formats/tensor.h"

namespace lockstep {

// Values to whole blocks of kQ8_0, kQ5_1, kQ4_K, kQ5_K, kQ6_K, kIQ4_NL, kIQ4_XS or kMQ4V2, so that
// decode() gives them back nearly; it rotates nothing. `importance` is empty, or weighs the squared
// error of each value. The bytes depend on the arguments alone, not on the processor. Returns
// false, having written nothing, if a value is NaN or beyond what the type's FP16 scales can reach.
[[nodiscard]] bool encode(DType type, std::span<const float> values, std::span<std::byte> blocks,
                          std::span<const float> importance = {});

}  // namespace lockstep
