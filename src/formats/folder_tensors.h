// A Hugging Face folder's tensors under GGUF's names and conventions.
#pragma once

#include "formats/architectures.h"
#include "formats/contents.h"

namespace lockstep {

// Adds the text model's tensors to `contents`, which holds its keys, and counts an MTP layer in.
// Fails on a tensor that it does not know: leaving one out would change the answers silently.
void convert_tensors(const Architecture& architecture, const LazyTensors& stored,
                     Contents& contents);

}  // namespace lockstep
