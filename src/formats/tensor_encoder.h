#pragma once

#include <span>
#include <string_view>

#include "base/thread_pool.h"
#include "formats/tensor.h"

namespace lockstep {

// Encodes a 16- or 32-bit tensor as `type`, one of encode()'s, whose blocks must fill its rows.
// Besides the result it takes a few rows of memory a thread, and the bytes do not depend on the
// threads. `mean_squares` is empty, or that of each column of the matrix's input: errors then weigh
// by it, and a rotated type gets AWQ's column scales. Errors name the tensor as `name`.
Tensor encode_tensor(std::string_view name, const Tensor& from, DType type,
                     std::span<const float> mean_squares, ThreadPool& pool);

}  // namespace lockstep
