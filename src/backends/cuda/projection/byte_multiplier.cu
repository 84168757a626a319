#include <string>

#include "backends/cuda/projection/byte_gemm.cuh"
#include "backends/cuda/projection/multiplier.h"
#include "backends/cuda/rotation/basis.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kQuantizedRows = 64;  // by a block

// For an operand whose producer made no bytes. A quad takes one group of one row.
__global__ void quantize_rows(OperandView x, ByteView bytes, int rows) {
#if LOCKSTEP_HOPPER
  allow_next_kernel();
  await_previous_kernel();
  const int index = blockIdx.x * kQuantizedRows + threadIdx.x / 4;
  const int row = bytes.first_row + min(index, rows - 1);
  GroupShare share;
  x.load_group(row, blockIdx.y, share);
  bytes.store_group(row, blockIdx.y, share, index < rows);
#endif
}

class ByteMultiplier final : public Multiplier {
 public:
  ByteMultiplier(Context& context, const PackedView& weights,
                 std::unique_ptr<Multiplier> other_rows)
      : context_(context),
        packed_(weights),
        weights_(context, weights),
        other_rows_(std::move(other_rows)),
        route_(std::string(other_rows_->route()) + " + " +
               std::string(Routes::name(Route::kByteGemm))) {}

  std::string_view route() const override { return route_; }

  void multiply(const OperandView& x, RowCount count, const Epilogue& epilogue) const override {
    const Prompts prompts = context_.prompts();
    if (prompts.rows == 0) return other_rows_->multiply(x, count, epilogue);
    // The replies go first, since their kernels write padding over the rows that follow them.
    context_.for_replies([&] { other_rows_->multiply(x, RowCount::rows(context_), epilogue); });
    multiply_prompts(x, prompts, epilogue);
  }

 private:
  void multiply_prompts(const OperandView& x, const Prompts& prompts,
                        const Epilogue& epilogue) const {
    const ByteView bytes = x.bytes->view(prompts);
    if (!x.bytes->holds(prompts)) {
      context_.launch(
          quantize_rows,
          {dim3(divide_up(prompts.rows, kQuantizedRows), x.groups()), 4 * kQuantizedRows}, x, bytes,
          prompts.rows);
    }
    const ByteView out = bytes_to_fill(epilogue.operand, prompts);
    // A span of SwiGLU's lies in two blocks, and the tensor cores would idle while they meet.
    const Rotation rotation = epilogue.kind == Epilogue::Kind::kResidual
                                  ? RotationPromise::of_prompt_bytes(epilogue.operand, x)
                                  : Rotation{};
    for (int tile = 0; tile < weights_.tiles();) {
      const ByteSlab slab = weights_.convert(tile, x, epilogue.kind == Epilogue::Kind::kGated);
      const TileSchedule schedule(divide_up(prompts.rows, kByteTokens), tile, slab.end_tile, 2,
                                  context_.card().multiprocessors);
      context_.launch(
          byte_gemm, {dim3(schedule.blocks()), kByteThreads, sizeof(ByteMemory), kClusterBlocks},
          {packed_, slab, schedule, bytes, x.groups(), prompts.rows, epilogue, out, rotation});
      tile = slab.end_tile;
    }
  }

  Context& context_;
  const PackedView& packed_;
  ByteWeights weights_;
  std::unique_ptr<Multiplier> other_rows_;
  std::string route_;
};

}  // namespace

std::unique_ptr<Multiplier> make_byte_multiplier(Context& context, const PackedView& weights,
                                                 std::unique_ptr<Multiplier> other_rows) {
  return std::make_unique<ByteMultiplier>(context, weights, std::move(other_rows));
}

}  // namespace lockstep::cuda
