#include <algorithm>

#include "backends/cuda/projection/gemm_partials.cuh"
#include "backends/cuda/projection/multiplier.h"
#include "backends/cuda/projection/succession.cuh"
#include "backends/cuda/rotation/basis.cuh"

namespace lockstep::cuda {
namespace {

// The shared memory that a block takes. Two blocks of one launch must never share a multiprocessor,
// or it ends far later than the others. So the epilogue that follows a small kernel, and finds
// whole multiprocessors free, takes more than half; the others follow it, and take the rest.
int block_shared_bytes(const Card& card, int tokens, Epilogue::Kind kind) {
  constexpr int kReservedPerBlock = 1024, kTilt = 2048;
  if (tokens > kMostPairedTokens) return card.shared_bytes;
  return (card.shared_bytes - kReservedPerBlock) / 2 +
         (kind == Epilogue::Kind::kResidual ? kTilt : -kTilt);
}

GemmKernel gemm_for(int tokens, int fixed_columns, bool rotates) {
  if (tokens <= 16) return narrow_gemm(tokens, fixed_columns, rotates);
  return tokens <= kMostPairedTokens ? medium_gemm(tokens) : wide_gemm(tokens);
}

// Taking the next kernel that has the rare types crosses neither limit.
static_assert(has_rare_types(kMostGemmTokens, 0) && has_rare_types(kMostRotatedTokens, 0));

class StreamMultiplier final : public Multiplier {
 public:
  StreamMultiplier(Context& context, const PackedView& weights, bool fixed_columns)
      : context_(context),
        weights_(weights),
        partials_(context.shared<PartialSums>().vectors.data()),
        rare_(std::ranges::any_of(weights.segments,
                                  [](const Segment& segment) { return is_rare(segment.type); })),
        fixed_columns_(fixed_columns && !rare_),
        succession_(context, weights) {}

  std::string_view route() const override {
    return Routes::name(fixed_columns_ ? Route::kFixedKGemm : Route::kTensorGemm);
  }

  void multiply(const OperandView& x, RowCount count, const Epilogue& epilogue) const override {
    const Rotation rotation = count.bound <= kMostRotatedTokens
                                  ? RotationPromise::of_step(epilogue.operand, x)
                                  : Rotation{};
    for (int first = 0; first < count.bound; first += kMostGemmTokens) {
      int tokens = std::min(round_up(count.bound - first, 8), kMostGemmTokens);
      while (rare_ && !has_rare_types(tokens, 0)) tokens += 8;
      const int shared_bytes = block_shared_bytes(context_.card(), tokens, epilogue.kind);
      context_.launch(gemm_for(tokens, fixed_columns_ ? x.width : 0, bool(rotation)),
                      {dim3(weights_.blocks), kGemmThreads, shared_bytes},
                      {weights_, x, count.live, first, partials_, shared_bytes, epilogue, rotation,
                       upcoming(tokens, shared_bytes)});
    }
  }

 private:
  // Above 16 tokens it is not the memory that limits a launch.
  Upcoming upcoming(int tokens, int shared_bytes) const {
    if (tokens > 16) return {};
    const int stage_bytes = weights_.largest_stage_bytes[weights_.blocks / 2];
    const int stages = std::min(kMaxStages, shared_bytes / (stage_bytes + tokens * kInputBytes<1>));
    return succession_.note_launch(stages * stage_bytes);
  }

  Context& context_;
  const PackedView& weights_;
  uint4* partials_;
  bool rare_, fixed_columns_;
  Succession succession_;
};

}  // namespace

std::unique_ptr<Multiplier> make_stream_multiplier(Context& context, const PackedView& weights,
                                                   bool fixed_columns) {
  return std::make_unique<StreamMultiplier>(context, weights, fixed_columns);
}

}  // namespace lockstep::cuda
