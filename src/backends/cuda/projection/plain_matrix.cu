#include "backends/cuda/projection/plain_matrix.h"
#include "backends/cuda/projection/residual.cuh"
#include "formats/blocks.h"

namespace lockstep::cuda {
namespace {

template <class Block>
struct BlockRows {
  const Block* blocks;
  int rows, columns;

  __device__ const Block& block(int row, int column) const {
    return blocks[size_t(row) * (columns / Block::kValues) + column / Block::kValues];
  }
  __device__ float value(int row, int column) const {
    return block(row, column).value(column % Block::kValues);
  }
};

// A block takes kRows rows of W and kTokens rows of x. Each chunk of columns is cut into kSlices,
// and a thread sums one slice of one row of W over all chunks.
constexpr int kRows = 16, kTokens = 8, kSlices = 16, kSlice = 16, kChunk = kSlices * kSlice;
static_assert(kChunk == kRows * kSlices, "a thread stages one column");

template <class Block>
__global__ void __launch_bounds__(kChunk)
    multiply_kernel(BlockRows<Block> weights, OperandView x, const int* live, const float* bias,
                    RowsView out) {
  __shared__ float staged[kChunk][kTokens];
  allow_next_kernel();
  await_previous_kernel();
  const int first_token = blockIdx.y * kTokens;
  const int row = blockIdx.x * kRows + threadIdx.x % kRows;
  const int slice = threadIdx.x / kRows;
  if (first_token >= *live) return;

  float sums[kTokens] = {};
  for (int chunk = 0; chunk < weights.columns; chunk += kChunk) {
    for (int token = 0; token < kTokens; ++token) {
      staged[threadIdx.x][token] =
          __half2float(x.data[x.offset(first_token + token, x.place_of(chunk + threadIdx.x))]);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kSlice; ++i) {
      const int column = slice * kSlice + i;
      if (row >= weights.rows || chunk + column >= weights.columns) break;
      const float weight = weights.value(row, chunk + column);
      for (int token = 0; token < kTokens; ++token) {
        sums[token] = fmaf(weight, staged[column][token], sums[token]);
      }
    }
    __syncthreads();
  }

  for (int token = 0; token < kTokens; ++token) staged[threadIdx.x][token] = sums[token];
  __syncthreads();
  const int token = slice;  // the first slices' threads each finish one token
  if (token >= kTokens || first_token + token >= *live || row >= weights.rows) return;
  float sum = 0;
  for (int i = 0; i < kSlices; ++i) sum += staged[i * kRows + threadIdx.x % kRows][token];
  out.row(first_token + token)[row] = fmaf(sum, x.scale(first_token + token), bias ? bias[row] : 0);
}

class PlainMatrix final : public Matrix {
 public:
  PlainMatrix(Context& context, std::span<const Tensor> parts) : context_(context) {
    for (const Tensor& part : parts) parts_.push_back({part, DeviceArray<std::byte>(part.bytes)});
  }

  std::string_view route() const override { return kPortableRoute; }

  void multiply(const OperandView& x, RowCount count, const float* bias,
                const RowsView& out) const override {
    int first = 0;
    for (const Part& part : parts_) {
      const dim3 blocks(divide_up<int>(part.info.rows, kRows), divide_up(count.bound, kTokens));
      visit_block(part.info.type, [&]<class Block>(const Block*) {
        context_.launch(multiply_kernel<Block>, {blocks, kChunk}, part.rows<Block>(), x, count.live,
                        bias ? bias + first : nullptr, RowsView{out.data + first, out.width});
      });
      first += part.info.rows;
    }
  }

  void embed(const ResidualTarget& target) const override {
    const Part& table = parts_.front();
    visit_block(table.info.type, [&]<class Block>(const Block*) {
      set_residual(context_, TokenRows<BlockRows<Block>>{table.rows<Block>(), context_.step().rows},
                   target);
    });
  }

 private:
  struct Part {
    TensorInfo info;
    DeviceArray<std::byte> bytes;

    template <class Block>
    BlockRows<Block> rows() const {
      return {reinterpret_cast<const Block*>(bytes.data()), static_cast<int>(info.rows),
              static_cast<int>(info.columns)};
    }
  };

  Context& context_;
  std::vector<Part> parts_;
};

}  // namespace

std::unique_ptr<Matrix> load_plain_matrix(Context& context, std::span<const Tensor> parts) {
  return std::make_unique<PlainMatrix>(context, parts);
}

}  // namespace lockstep::cuda
