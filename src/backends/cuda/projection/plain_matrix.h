#pragma once

#include "backends/cuda/projection/matrix.h"

namespace lockstep::cuda {

// The portable route: weights stay in the file's blocks.
std::unique_ptr<Matrix> load_plain_matrix(Context& context, std::span<const Tensor> parts);

}  // namespace lockstep::cuda
