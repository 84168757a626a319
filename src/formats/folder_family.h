// What the folder of a mixture of experts holds beyond that of a dense hybrid.
#pragma once

#include <span>

#include "formats/architectures.h"
#include "formats/contents.h"
#include "formats/safetensors.h"

namespace lockstep::folder {

// Each gives keys that lack the architecture's name, and fails, naming it, on a setting that they
// cannot express. `recurrent` says of each layer whether it is a GDN.
Metadata expert_keys(const Metadata& config);
Metadata stream_keys(const Metadata& config, std::span<const int64_t> recurrent);

// Joins each layer's experts.N.X.weight, where experts are stored singly, into experts.X.
void stack_experts(int64_t experts, LazyTensors& stored);

// Moves the n-gram table from `stored` to `contents`, and the constants of its hash to the keys.
void take_ngram_table(const Architecture& architecture, Safetensors& stored, Contents& contents);

}  // namespace lockstep::folder
