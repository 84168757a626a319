// A Hugging Face folder's settings under GGUF's keys.
#pragma once

#include "formats/architectures.h"
#include "formats/contents.h"

namespace lockstep {

// config.json with its text_config raised to the top.
Metadata text_config(const Metadata& config);

// Fails, naming it, if it is none of ours.
const Architecture& architecture_of(const Metadata& config);

// The model's keys without its MTP layers, and the tensors that follow from settings alone. Fails,
// naming it, on a setting whose maths Lockstep does not compute.
Contents convert_config(const Architecture& architecture, const Metadata& config);

// Adds the sampling defaults of generation_config.json.
void add_sampling_defaults(const Metadata& generation, Metadata& keys);

// Adds a file's eos_token_id, one or a list, to tokenizer.ggml.eos_token_ids.
void add_end_tokens(const Metadata& settings, Metadata& keys);

}  // namespace lockstep
