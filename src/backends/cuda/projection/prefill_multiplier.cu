#include <string>
#include <utility>

#include "backends/cuda/projection/multiplier.h"
#include "backends/cuda/projection/prefill_gemm.cuh"

namespace lockstep::cuda {
namespace {

// A launch, and roughly how many cycles it takes.
struct Plan {
  void (*kernel)(PrefillGemm);
  int shared_bytes;
  TileSchedule schedule;
  int64_t cycles;
};

class PrefillMultiplier final : public Multiplier {
 public:
  PrefillMultiplier(Context& context, const PackedView& weights,
                    std::unique_ptr<Multiplier> few_rows)
      : context_(context),
        weights_(weights),
        few_rows_(std::move(few_rows)),
        route_(std::string(few_rows_->route())
                   .append(" + ")
                   .append(Routes::name(Route::kPrefillGemm))) {}

  std::string_view route() const override { return route_; }

  void multiply(const OperandView& x, RowCount count, const Epilogue& epilogue) const override {
    if (count.bound <= kMostGemmTokens) return few_rows_->multiply(x, count, epilogue);
    // Narrow tiles convert each weight more often, but may fill the last wave better.
    const Plan wide = plan<128>(count.bound), narrow = plan<88>(count.bound);
    const Plan& best = narrow.cycles < wide.cycles ? narrow : wide;
    if (stream_cycles(count.bound) < best.cycles) return few_rows_->multiply(x, count, epilogue);
    context_.launch(
        best.kernel,
        {dim3(best.schedule.blocks()), kPrefillThreads, best.shared_bytes, kClusterBlocks},
        {weights_, x, count.live, best.schedule, epilogue});
  }

 private:
  static constexpr int kLaunchCycles = 10000;

  int units() const { return weights_.cuts[weights_.blocks]; }

  template <int N>
  Plan plan(int rows) const {
    static_assert(sizeof(PrefillMemory<N>) <= 227 * 1024);
    constexpr int kUnitCycles = 16 * N + 600;
    const TileSchedule schedule(units() / weights_.tile_units, 0, round_up(rows, 8), N,
                                context_.card().multiprocessors);
    return {prefill_gemm_kernel<N>, sizeof(PrefillMemory<N>), schedule,
            kLaunchCycles + int64_t{kUnitCycles} * weights_.tile_units * schedule.waves()};
  }

  // It shares a tile among several blocks, and so wins where tiles are few and long.
  int64_t stream_cycles(int rows) const {
    constexpr int kUnitCycles = 3500;
    return divide_up(rows, kMostGemmTokens) *
           (kLaunchCycles + int64_t{kUnitCycles} * divide_up(units(), weights_.blocks));
  }

  Context& context_;
  const PackedView& weights_;
  std::unique_ptr<Multiplier> few_rows_;
  std::string route_;
};

}  // namespace

std::unique_ptr<Multiplier> make_prefill_multiplier(Context& context, const PackedView& weights,
                                                    std::unique_ptr<Multiplier> few_rows) {
  return std::make_unique<PrefillMultiplier>(context, weights, std::move(few_rows));
}

}  // namespace lockstep::cuda
