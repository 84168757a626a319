#pragma once

#include <cstddef>
#include <span>

#include "formats/tensor.h"

namespace lockstep {

// Values to whole blocks of kQ8_0, kQ5_1, kQ4_K, kQ5_K, kQ6_K, kIQ4_NL, kIQ4_XS or kMQ4V2, so that
// decode() gives them back nearly; it rotates nothing, and fails on another type. `importance` is
// empty, or weighs the squared error of each value, and is finite and not negative. A block's bytes
// depend on its values and importance alone, not on the processor. Returns false, having written
// nothing, if a value is NaN or beyond what the type's FP16 scales can reach.
[[nodiscard]] bool encode(DType type, std::span<const float> values, std::span<std::byte> blocks,
                          std::span<const float> importance = {});

}  // namespace lockstep
