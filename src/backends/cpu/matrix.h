#pragma once

#include <memory>

#include "backends/cpu/memory.h"
#include "backends/cpu/tiles.h"
#include "base/thread_pool.h"
#include "formats/tensor.h"

namespace lockstep::cpu {

// A weight matrix in tiles. Rows of zeros fill its last strip.
class Matrix {
 public:
  Matrix(const Tensor& tensor, HugeArena& arena, ThreadPool& pool);

  static size_t packed_bytes(const TensorInfo& info);

  DType type() const { return info_.type; }
  int rows() const { return static_cast<int>(info_.rows); }
  int columns() const { return static_cast<int>(info_.columns); }
  int strips() const { return divide_up(rows(), kStrip); }

  template <class Block>
  const Tile<Block>* tiles(int strip) const {
    return reinterpret_cast<const Tile<Block>*>(data_.get()) +
           strip * (info_.columns / Block::kValues);
  }

  // Of a rotated type, the rotated values.
  void decode_row(int row, float* values) const;

 private:
  TensorInfo info_;
  std::shared_ptr<std::byte[]> data_;
};

}  // namespace lockstep::cpu
