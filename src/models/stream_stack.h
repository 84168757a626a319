// Flash-Next's layers: several residual streams, with a hyper-connection before each sublayer.
#pragma once

#include <cstddef>
#include <memory>

#include "models/stack.h"

namespace lockstep {

// The activations that it needs beside LayerBuffers. None for a model without streams.
size_t stream_values_per_row(const ModelConfig& config);

// The buffers must outlive the result.
std::unique_ptr<Stack> load_stream_stack(Backend& backend, const Capacity& capacity,
                                         const WeightLoader& loader, const Layout& layout,
                                         KvFormat kv, LayerBuffers& buffers);

}  // namespace lockstep
