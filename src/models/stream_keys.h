#pragma once

#include "models/config.h"
#include "models/keys.h"

namespace lockstep {

// Adds what Flash-Next has beyond a mixture of experts: the streams, the indexer and the n-grams.
void read_stream_keys(const Checkpoint& checkpoint, const Keys& keys, ModelConfig& config);

}  // namespace lockstep
