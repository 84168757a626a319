#pragma once

#include "formats/checkpoint.h"

namespace lockstep {

// All the keys that a GGUF file of a folder's model needs: its settings, those that only llama.cpp
// reads, the tokenizer and the chat template. Fails if GGUF cannot describe the tokenizer.
Metadata folder_keys(const Checkpoint& folder);

}  // namespace lockstep
