// GGUF's types that no kernel reads. Each becomes a wider type that holds exactly its values.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "formats/contents.h"

namespace lockstep {

struct Widening {
  TypeTraits from;  // its `type` is GGUF's id, and none of kTypes
  DType to;
  // Returns false if a block's scale is NaN, or so large that its offset would overflow FP16.
  bool (*convert)(const std::byte* from, std::byte* to, int64_t blocks);
};

// Q4_0 to Q4_1, Q5_0 to Q5_1, Q3_K to Q6_K, and IQ3_S to Q5_K.
std::span<const Widening> widenings();

// Null for any other type.
const Widening* find_widening(DType from);

// The tensor `info`, whose type is widening.to, from the narrow blocks `stored`, which `owner`
// keeps alive. Reading it converts them, on all cores if they are many; but the n-gram table stays
// as it is stored.
LazyTensor widened(const Widening& widening, const std::string& name, TensorInfo info,
                   std::span<const std::byte> stored, const std::shared_ptr<const void>& owner);

}  // namespace lockstep
