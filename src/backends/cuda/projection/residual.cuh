// The end of a sublayer: a new residual, and the next sublayer's normed operand.
#pragma once

#include "backends/cuda/activations.cuh"
#include "backends/cuda/context.h"
#include "backends/cuda/overlap.cuh"

namespace lockstep::cuda {

struct ResidualTarget {
  RowsView residual;
  OperandView normed;
  const float* gain;
};

class DeviceNorm {
 public:
  explicit DeviceNorm(const Norm& norm) : gain_(norm.gain), epsilon_(norm.epsilon) {}

  ResidualTarget target(Rows& residual, Operand& normed) const {
    return {view(residual), view_to_fill(normed, epsilon_), gain_.data()};
  }

 private:
  DeviceArray<float> gain_;
  float epsilon_;
};

// A block sets one group of one row to source(row, column).
template <class Source>
__global__ void set_residual_kernel(Source source, const int* rows, ResidualTarget target) {
  __shared__ float squares[OperandView::kGroup];
  allow_next_kernel();
  const int row = blockIdx.y;
  const int column = blockIdx.x * OperandView::kGroup + threadIdx.x;
  if (row >= *rows) return await_previous_kernel();
  const float gain = column < target.residual.width ? target.gain[column] : 0;
  await_previous_kernel();

  float value = 0;
  if (column < target.residual.width) {
    value = source(row, column);
    target.residual.row(row)[column] = value;
    target.normed.store(row, column, value * gain);
  }
  squares[threadIdx.x] = value * value;
  for (int half = OperandView::kGroup / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) squares[threadIdx.x] += squares[threadIdx.x + half];
  }
  if (threadIdx.x == 0) {
    target.normed.squares[blockIdx.x * target.normed.row_capacity + row] = squares[0];
  }
}

template <class Source>
void set_residual(Context& context, const Source& source, const ResidualTarget& target) {
  context.launch(set_residual_kernel<Source>,
                 {dim3(target.normed.groups(), context.bounds().rows), OperandView::kGroup}, source,
                 &context.step().counts->rows, target);
}

// The source of an embedding. `Table` has value(row, column).
template <class Table>
struct TokenRows {
  Table table;
  const DeviceRow* rows;

  __device__ float operator()(int row, int column) const {
    return table.value(rows[row].token, column);
  }
};

}  // namespace lockstep::cuda
