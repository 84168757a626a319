#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

#include <algorithm>
#include <bit>
#include <vector>

#include "backends/cuda/experts/router.cuh"
#include "backends/cuda/overlap.cuh"

namespace lockstep::cuda {
namespace {

namespace cg = cooperative_groups;

constexpr int kTeam = 32;   // threads that choose for a row
constexpr int kTeams = 16;  // in a block, and as many again that help them
constexpr int kLeastTeams = 4;
static_assert(ExpertsShape::kMaxUsed <= kTeam);

struct Routing {
  OperandView x;
  const int* rows;
  RowsView logits;
  bool has_remainders;
  ExpertChoice* choices;
  float* scales;
  ExpertsPlan plan;

  __device__ float logit(int row, int expert) const {
    const float* sums = logits.row(row) + expert;
    return sums[0] + (has_remainders ? sums[plan.shared_expert + 1] : 0);
  }
  __device__ ExpertChoice* choices_of(int row) const {
    return choices + size_t(row) * plan.row_terms;
  }
};

// Keys compare as their logits do. What is not finite becomes a NaN above all others, and so spoils
// the row's weights. Zero is no key.
__device__ unsigned key_of(float logit) {
  const unsigned bits = __float_as_uint(logit == 0 ? 0 : logit);
  return !isfinite(logit) ? ~0U : bits >> 31 ? ~bits : bits | 1U << 31;
}
__device__ float logit_of(unsigned key) {
  return __uint_as_float(key >> 31 ? key ^ 1U << 31 : ~key);
}

// Four rows of core matrices, transposed, are the same piece of each thread of a quad.
__device__ void copy_input(const Routing& routing, int row) {
  const OperandView& x = routing.x;
#pragma unroll 1
  for (int i = threadIdx.z * kTeam + threadIdx.x; i < 4 * x.groups(); i += 2 * kTeam) {
    const auto* from = reinterpret_cast<const uint4*>(x.data + x.offset(row, 32 * i));
    const uint4 a = from[0], b = from[8], c = from[16], d = from[24];
    uint4* to = routing.plan.inputs.pieces(row) + 4 * i;
    to[0] = {a.x, b.x, c.x, d.x};
    to[1] = {a.y, b.y, c.y, d.y};
    to[2] = {a.z, b.z, c.z, d.z};
    to[3] = {a.w, b.w, c.w, d.w};
  }
}

// A thread holds kOwn of the row's logits, and thread k keeps the k-th choice.
template <int kOwn>
__device__ void choose(const Routing& routing, int row) {
  const auto team = cg::tiled_partition<kTeam>(cg::this_thread_block());
  const int count = routing.plan.shared_expert, used = routing.plan.row_terms - 1;
  const int thread = threadIdx.x;

  float logits[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) logits[i] = routing.logit(row, min(i * kTeam + thread, count));
  unsigned keys[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) keys[i] = i * kTeam + thread < count ? key_of(logits[i]) : 0;

  unsigned own_key = 0;
  int own_expert = 0;
#pragma unroll 1
  for (int k = 0; k < used; ++k) {
    unsigned greatest = 0;
#pragma unroll
    for (const unsigned key : keys) greatest = max(greatest, key);
    greatest = cg::reduce(team, greatest, cg::greater<unsigned>());
    int first = kOwn;
#pragma unroll
    for (int i = kOwn - 1; i >= 0; --i) first = keys[i] == greatest ? i : first;
    const int expert = cg::reduce(team, first * kTeam + thread, cg::less<int>());
#pragma unroll
    for (int i = 0; i < kOwn; ++i) keys[i] = i * kTeam == expert - thread ? 0 : keys[i];
    if (thread == k) own_key = greatest, own_expert = expert;
  }

  const float share = expf(logit_of(own_key) - logit_of(team.shfl(own_key, 0)));
  float total = 0;
#pragma unroll
  for (int k = 0; k < ExpertsShape::kMaxUsed; ++k) {
    total = __fadd_rn(total, team.shfl(thread < used ? share : 0, k));
  }
  if (thread < used) routing.choices_of(row)[thread] = {own_expert, share / total};
}

// The rest of what a row's terms need.
__device__ void help(const Routing& routing, int row) {
  const int shared = routing.plan.shared_expert;
  const float logit = routing.logit(row, shared), scale = routing.x.scale(row);
  if (threadIdx.x > 0) return;
  routing.scales[row] = scale;
  routing.choices_of(row)[routing.plan.row_terms - 1] = {shared, 1 / (1 + expf(-logit))};
}

// A counting sort by one block. An expert's runs follow one another, so that they find its weights
// in the cache; the order of the experts is free, which saves a scan.
class Placer {
 public:
  __device__ void clear(const ExpertsPlan& plan) {
    for_each(plan.shared_expert + 1, [&](int expert) { next_place_[expert] = 0; });
    for_each(1, [&](int) { places_ = runs_ = 0; });
  }

  __device__ void place(const Routing& routing, int rows) {
    const ExpertsPlan& plan = routing.plan;
    const int terms = rows * plan.row_terms;
    __syncthreads();
    for_each(terms, [&](int term) { atomicAdd(&next_place_[routing.choices[term].expert], 1); });
    __syncthreads();
    for_each(plan.shared_expert + 1, [&](int expert) {
      const int own = next_place_[expert];
      if (own == 0) return;
      const int first = next_place_[expert] = atomicAdd(&places_, own);
      ExpertRun* run = plan.runs + atomicAdd(&runs_, divide_up(own, plan.run_places));
#pragma unroll 1
      for (int done = 0; done < own; done += plan.run_places) {
        *run++ = {expert, first + done, min(plan.run_places, own - done)};
      }
    });
    __syncthreads();
    for_each(plan.run_count - runs_, [&](int spare) { plan.runs[runs_ + spare] = {}; });
    for_each(terms, [&](int term) {
      const int row = term / plan.row_terms;
      const ExpertChoice choice = routing.choices[term];
      const TermPlace place{row, term, routing.scales[row], choice.weight};
      plan.places[atomicAdd(&next_place_[choice.expert], 1)] = place;
    });
  }

 private:
  template <class Visit>
  __device__ static void for_each(int count, const Visit& visit) {
    const auto block = cg::this_thread_block();
#pragma unroll 1
    for (int i = block.thread_rank(); i < count; i += block.size()) visit(i);
  }

  int next_place_[ExpertsShape::kMaxCount + 1];  // at first, how many an expert needs
  int places_, runs_;
};

// Of the two blocks (y) for some rows (x), one chooses and the other copies the inputs. If kAlone,
// the first has all the rows, and also places their terms.
template <int kOwn, bool kAlone>
__global__ void __launch_bounds__(2 * kTeam * kTeams) choose_experts_kernel(Routing routing) {
  __shared__ Placer placer;
  __shared__ ExpertChoice choices[kTeams * (ExpertsShape::kMaxUsed + 1)];
  __shared__ float scales[kTeams];
  allow_next_kernel();
  const int rows = *routing.rows, row = blockIdx.x * kTeams + threadIdx.y;
  if constexpr (kAlone) {
    routing.choices = choices;
    routing.scales = scales;
    placer.clear(routing.plan);
  }
  await_previous_kernel();
  if (blockIdx.y == 1) {
    if (row < rows) copy_input(routing, row);
    return;
  }
  if (row < rows) threadIdx.z == 0 ? choose<kOwn>(routing, row) : help(routing, row);
  if constexpr (kAlone) placer.place(routing, rows);
}

__global__ void __launch_bounds__(2 * kTeam * kTeams) place_terms_kernel(Routing routing) {
  __shared__ Placer placer;
  allow_next_kernel();
  placer.clear(routing.plan);
  await_previous_kernel();
  placer.place(routing, *routing.rows);
}

template <bool kAlone>
auto choosing_kernel(int count) {
  if (count <= 8 * kTeam) return choose_experts_kernel<8, kAlone>;
  if (count <= 16 * kTeam) return choose_experts_kernel<16, kAlone>;
  return choose_experts_kernel<ExpertsShape::kMaxCount / kTeam, kAlone>;
}

}  // namespace

// The logits are a projection, which may round its weights to 11 bits. So a weight is cut there,
// and the remainders are more rows, unless all are zero, as in a router that was trained in BF16.
ExpertRouter::ExpertRouter(Context& context, const ExpertsSpec& spec, const RouterMemory& memory)
    : context_(context), memory_(memory) {
  std::vector<float> weights = spec.router;
  weights.insert(weights.end(), spec.shared_gate.begin(), spec.shared_gate.end());
  std::vector<float> remainders;
  remainders.reserve(weights.size());
  for (float& weight : weights) {
    const auto leading = std::bit_cast<float>(std::bit_cast<uint32_t>(weight) & ~0x1FFFU);
    remainders.push_back(weight - leading);
    weight = leading;
  }
  has_remainders_ = std::ranges::any_of(remainders, [](float each) { return each != 0; });
  if (has_remainders_) weights.insert(weights.end(), remainders.begin(), remainders.end());
  const Tensor matrix{{DType::kF32, std::ssize(weights) / spec.width(), spec.width()},
                      std::as_bytes(std::span(weights))};
  matrix_ = load_matrix(context, {&matrix, 1}, Arithmetic::kSixteenBits);
}

void ExpertRouter::route(const OperandView& x, const ExpertsPlan& plan) const {
  const RowCount count = RowCount::rows(context_);
  const RowsView logits{memory_.logits.data(), memory_.pitch};
  matrix_->multiply(x, count, nullptr, logits);
  const Routing routing{
      x, count.live, logits, has_remainders_, memory_.choices.data(), memory_.scales.data(), plan};
  const dim3 threads(kTeam, std::clamp(count.bound, kLeastTeams, kTeams), 2);
  const Grid grid{dim3(divide_up(count.bound, kTeams), 2), threads};
  if (count.bound <= kTeams)
    return context_.launch(choosing_kernel<true>(plan.shared_expert), grid, routing);
  context_.launch(choosing_kernel<false>(plan.shared_expert), grid, routing);
  context_.launch(place_terms_kernel, {1, threads}, routing);
}

}  // namespace lockstep::cuda
