#pragma once

#include <cstring>
#include <memory>
#include <vector>

#include "support/values.h"

namespace lockstep {

// Repeats 128 random rows, which is much quicker to make.
inline Tensor repeated_weights(testing::Random& random, DType type, int rows, int columns) {
  const Tensor tile = testing::random_tensor(random, type, 128, columns);
  const TensorInfo info{type, rows, columns};
  const auto bytes = std::make_shared<std::vector<std::byte>>(info.size_bytes());
  for (int row = 0; row < rows; ++row) {
    std::memcpy(&(*bytes)[row * info.row_bytes()], tile.row(row % 128).data(), info.row_bytes());
  }
  return {info, *bytes, bytes};
}

}  // namespace lockstep
