// The mixture of experts: a plan, the products of one route, and the sum of each row's terms.
#include <algorithm>
#include <map>

#include "backends/cuda/experts/products.h"
#include "backends/cuda/experts/router.cuh"
#include "backends/cuda/ops.h"
#include "backends/cuda/projection/residual.cuh"

namespace lockstep::cuda {
namespace {

// Scratch for the layers of one shape.
class ExpertsMemory {
 public:
  static const ExpertsMemory& of(Context& context, const ExpertsShape& shape, int width) {
    auto& all = context.shared<std::map<std::pair<ExpertsShape, int>, ExpertsMemory>>();
    return all.try_emplace({shape, width}, shape, width, context.capacity().rows).first->second;
  }

  ExpertsMemory(const ExpertsShape& shape, int width, int rows)
      : shape_(shape),
        width_(width),
        input_pitch_(round_up(width, HalfRows::kGroup)),
        hidden_pitch_(round_up(std::max(shape.hidden, shape.shared_hidden), HalfRows::kGroup)),
        router_(shape, rows),
        runs_(run_count(StepBounds::of_rows(rows), ExpertProducts::kShortRun)),
        places_(size_t(rows) * (shape.used + 1)),
        inputs_(size_t(rows) * input_pitch_),
        hidden_(places_.size() * hidden_pitch_),
        terms_(places_.size() * width) {}

  const RouterMemory& router() const { return router_; }

  ExpertsPlan plan(int rows, int run_places) const {
    return {.shared_expert = shape_.count,
            .width = width_,
            .row_terms = shape_.used + 1,
            .run_places = run_places,
            .run_count = run_count(rows, run_places),
            .runs = runs_.data(),
            .places = places_.data(),
            .inputs = {inputs_.data(), input_pitch_},
            .hidden = {hidden_.data(), hidden_pitch_},
            .terms = terms_.data()};
  }

 private:
  // Each routed expert that has a place may end in a run with only that one.
  int run_count(int rows, int run_places) const {
    const int places = rows * shape_.used, experts = std::min(places, shape_.count);
    return experts + (places - experts) / run_places + divide_up(rows, run_places);
  }

  ExpertsShape shape_;
  int width_, input_pitch_, hidden_pitch_;
  RouterMemory router_;
  DeviceArray<ExpertRun> runs_;
  DeviceArray<TermPlace> places_;
  DeviceArray<half> inputs_, hidden_;
  DeviceArray<float> terms_;
};

// y, summed in the order of the row's choices. All its loads go out before the first addition.
struct TermSum {
  ExpertsPlan plan;
  bool split_routed, split_shared;

  __device__ float operator()(int row, int column) const {
    const int used = plan.row_terms - 1;
    const int split = (column & ~255) | (column & 1) << 7 | (column & 255) >> 1;
    const float* terms = plan.term(row * plan.row_terms);
    float routed[ExpertsShape::kMaxUsed];
#pragma unroll
    for (int k = 0; k < ExpertsShape::kMaxUsed; ++k) {
      routed[k] = k < used ? terms[k * plan.width + (split_routed ? split : column)] : 0;
    }
    float sum = terms[used * plan.width + (split_shared ? split : column)];
#pragma unroll
    for (const float term : routed) sum += term;
    return sum;
  }
};

struct ResidualAndTerms {
  RowsView residual;
  TermSum y;

  __device__ float operator()(int row, int column) const {
    return residual.row(row)[column] + y(row, column);
  }
};

__global__ void sum_terms_kernel(TermSum y, const int* rows, RowsView out) {
  allow_next_kernel();
  await_previous_kernel();
  const int row = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
  if (row < *rows && column < out.width) out.row(row)[column] = y(row, column);
}

std::unique_ptr<ExpertProducts> choose_products(Context& context, const ExpertsSpec& spec) {
  const bool grouped = std::ranges::all_of(matrices_of(spec), [&](const TensorInfo* matrix) {
    return context.routes().admits(Route::kGroupedGemm, *matrix);
  });
  return (grouped ? make_grouped_products : make_portable_products)(context, spec);
}

class DeviceExperts final : public Experts {
 public:
  DeviceExperts(Context& context, const ExpertsSpec& spec)
      : context_(context),
        memory_(ExpertsMemory::of(context, spec.shape, spec.width())),
        router_(context, spec, memory_.router()),
        products_(choose_products(context, spec)),
        norm_(spec.norm) {}

  std::string_view route() const override { return products_->route(); }

  void run(const Step& /*step*/, const Operand& x, Rows& out) override {
    constexpr int kThreads = 256;
    const TermSum y = find_terms(x);
    const RowCount count = RowCount::rows(context_);
    context_.launch(sum_terms_kernel,
                    {dim3(count.bound, divide_up(y.plan.width, kThreads)), kThreads}, y, count.live,
                    view(out));
  }

  void add(const Step& /*step*/, const Operand& x, Rows& residual, Operand& normed) override {
    const ResidualAndTerms sum{view(residual), find_terms(x)};
    set_residual(context_, sum, norm_.target(residual, normed));
  }

 private:
  TermSum find_terms(const Operand& x) const {
    const int rows = context_.bounds().rows;
    const ExpertsPlan plan = memory_.plan(rows, products_->run_places(rows));
    router_.route(view(x), plan);
    products_->multiply(plan);
    const auto [routed, shared] = products_->splits_terms();
    return {plan, routed, shared};
  }

  Context& context_;
  const ExpertsMemory& memory_;
  ExpertRouter router_;
  std::unique_ptr<ExpertProducts> products_;
  DeviceNorm norm_;
};

}  // namespace

std::unique_ptr<Experts> make_experts(Context& context, const ExpertsSpec& spec) {
  check_experts(spec);
  return std::make_unique<DeviceExperts>(context, spec);
}

}  // namespace lockstep::cuda
