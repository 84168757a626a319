// The metadata of the HFQM files that Lockstep writes.
#pragma once

#include <string>

#include "formats/architectures.h"
#include "formats/checkpoint.h"

namespace lockstep::hfqm {

// A folder's settings and tokenizer, or else a GGUF file's keys.
std::string model_metadata(const Checkpoint& checkpoint, const Architecture& architecture);

std::string mtp_metadata(const Checkpoint& checkpoint, const Architecture& architecture);

}  // namespace lockstep::hfqm
