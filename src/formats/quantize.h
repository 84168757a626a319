#pragma once

#include <string_view>

#include "formats/contents.h"

namespace lockstep {

// Whether a matrix picks experts or keys, or weighs streams. These are small, and an error in them
// changes a choice, so they are never quantised.
bool is_routing(std::string_view name);

// Makes the weight matrices quantise as they are read. `type` is kQ8_0 or kIQ4_XS. Fails if the
// model is quantised already.
void quantize_on_read(LazyTensors& tensors, DType type, int threads);

}  // namespace lockstep
