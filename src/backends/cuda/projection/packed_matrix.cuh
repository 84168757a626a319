// The tensor-core route: weights repacked once, and a division of the work fixed by their shape.
#pragma once

#include "backends/cuda/projection/matrix.h"
#include "backends/cuda/projection/multiplier.h"
#include "backends/cuda/projection/packed_layout.cuh"
#include "backends/cuda/projection/residual.cuh"

namespace lockstep::cuda {

// Neighbouring parts of one type. A segment starts a new tile.
struct Segment {
  const char* data;
  DType type;
  int first_tile, end_tile;
  int first_output, outputs;
  int parts, header_bytes, part_bytes;  // of its PackedLayout

  __host__ __device__ int unit_bytes() const { return header_bytes + parts * part_bytes; }
};

struct PackedView {
  static constexpr int kMaxSegments = 6;
  static constexpr int kMaxBlocks = 160;

  Segment segments[kMaxSegments];
  const float* row_scales;  // for each row of each tile, undoes its gain
  int tile_units;
  // Block b of the GEMM multiplies the units from cuts[b] to cuts[b + 1], at least one.
  int blocks;
  int cuts[kMaxBlocks + 1];
  // Of each block's weights, so that a few rows of a wide type do not cost every ring its depth.
  uint16_t largest_stage_bytes[kMaxBlocks];

  __device__ const Segment& segment_of(int tile) const {
    const Segment* segment = segments;
    while (tile >= segment->end_tile) ++segment;
    return *segment;
  }
};

class PackedMatrix final : public Matrix {
 public:
  enum class Order {
    kStacked,
    kInterleaved,  // row by row, of two parts of one type and size: gate and up
  };

  // It multiplies the values that the blocks hold. multiply() fills the columns of `out` from
  // `first_output` on, and reads the bias from there.
  PackedMatrix(Context& context, std::span<const Tensor> parts, Order order,
               Arithmetic arithmetic = Arithmetic::kAny, int first_output = 0);

  static size_t bytes(const TensorInfo& part);

  const PackedView& view() const { return view_; }

  std::string_view route() const override;
  void multiply(const OperandView& x, RowCount count, const float* bias,
                const RowsView& out) const override;
  void embed(const ResidualTarget& target) const override;

  // out = silu(W_gate x) * (W_up x), for interleaved parts.
  void multiply_gated(const OperandView& x, const OperandView& out) const;
  // residual += W x
  void multiply_add(const OperandView& x, const ResidualTarget& target) const;

 private:
  Context& context_;
  DeviceArray<char> data_;
  DeviceArray<float> row_scales_;
  PackedView view_{};
  std::unique_ptr<Multiplier> multiplier_;
};

}  // namespace lockstep::cuda
