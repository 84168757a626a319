#pragma once

#include "formats/contents.h"

namespace lockstep {

// Makes the weight matrices quantise as they are read. `type` is kQ8_0 or kIQ4_XS. Fails if the
// model is quantised already.
void quantize_on_read(LazyTensors& tensors, DType type, int threads);

}  // namespace lockstep
