#pragma once

#include <cstddef>
#include <span>

#include "formats/tensor.h"

namespace lockstep {

// Values to whole blocks of kQ8_0, kIQ4_NL or kIQ4_XS. The bytes depend on the values alone, not
// on the processor. Returns false, having written nothing, if a value is NaN or beyond +-2^22,
// which an FP16 scale cannot reach.
[[nodiscard]] bool encode(DType type, std::span<const float> values, std::span<std::byte> blocks);

}  // namespace lockstep
