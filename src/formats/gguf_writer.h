// A checkpoint as a GGUF file of version 3, in the conventions of llama.cpp's converter.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string_view>

#include "formats/checkpoint.h"
#include "formats/gguf_keys.h"

namespace lockstep {

// Gives each value the kind that llama.cpp demands of its key. Fails if that cannot hold it.
StoredKeys store_keys(const Metadata& metadata);

// How the tensors are stored.
struct GgufEncoding {
  // Asked for each tensor, before anything is written.
  std::function<DType(std::string_view name)> type;
  // Called for each tensor, or slice, whose own type is another.
  std::function<Tensor(std::string_view name, const Tensor& tensor, DType type)> encode;
};

// Writes the checkpoint's tensors under `keys`, from the first byte to the last, holding one tensor
// at a time, or a slice of the n-gram table, whose parts become one. Keys that describe how another
// file was laid out are dropped.
void write_gguf(const Checkpoint& checkpoint, StoredKeys keys, const GgufEncoding& encoding,
                const std::function<void(std::span<const std::byte>)>& sink);

}  // namespace lockstep
