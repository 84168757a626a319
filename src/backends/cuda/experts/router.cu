#include <algorithm>
#include <bit>
#include <vector>

#include "backends/cuda/experts/router.cuh"
#include "backends/cuda/overlap.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kTeam = 64;   // threads that choose for a row
constexpr int kTeams = 16;  // in a block
constexpr int kOwn = ExpertsShape::kMaxCount / kTeam;
static_assert(ExpertsShape::kMaxUsed < kTeam);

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
};

// Keys compare as their logits do, and of equal logits the lower index has the greater key. What is
// not finite becomes a NaN above all others, and so spoils the row's weights. Zero is no key.
using Key = unsigned long long;

__device__ unsigned ordered_bits(float logit) {
  const unsigned bits = __float_as_uint(logit == 0 ? 0 : logit);
  return !isfinite(logit) ? ~0U : bits >> 31 ? ~bits : bits | 1U << 31;
}
__device__ Key key_of(unsigned ordered, int expert) {
  return Key{ordered} << 32 | ~unsigned(expert);
}
__device__ int expert_of(Key key) { return static_cast<int>(~unsigned(key)); }
__device__ float logit_of(Key key) {
  const unsigned ordered = key >> 32;
  return __uint_as_float(ordered >> 31 ? ordered ^ 1U << 31 : ~ordered);
}

__device__ int rank_among(Key key, const Key* keys, int count) {
  int rank = 0;
#pragma unroll 8
  for (int i = 0; i < count; ++i) rank += keys[i] > key;
  return rank;
}

struct TeamMemory {
  Key keys[ExpertsShape::kMaxUsed * kOwn];  // each thread's greatest; and then the candidates
  Key chosen[ExpertsShape::kMaxUsed];
  Key bar;
  int candidates;
};

// Four rows of core matrices, transposed, are the same piece of each thread of a quad.
__device__ void copy_input(const Routing& routing, int row) {
  const OperandView& x = routing.x;
#pragma unroll 1
  for (int i = threadIdx.x; i < 4 * x.groups(); i += kTeam) {
    const auto* from = reinterpret_cast<const uint4*>(x.data + x.offset(row, 32 * i));
    const uint4 a = from[0], b = from[8], c = from[16], d = from[24];
    uint4* to = routing.plan.inputs.pieces(row) + 4 * i;
    to[0] = {a.x, b.x, c.x, d.x};
    to[1] = {a.y, b.y, c.y, d.y};
    to[2] = {a.z, b.z, c.z, d.z};
    to[3] = {a.w, b.w, c.w, d.w};
  }
}

// The `used`-th greatest of the threads' greatest keys is a bar that few others pass, so only those
// are ranked.
__device__ void choose(const Routing& routing, int row, TeamMemory& team) {
  const int count = routing.plan.shared_expert, used = routing.plan.row_terms - 1;
  const int thread = threadIdx.x;
  const bool live = row < *routing.rows;
  const auto owns = [&](int i) { return live && i * kTeam + thread < count; };

  float logits[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) logits[i] = owns(i) ? routing.logit(row, i * kTeam + thread) : 0;
  const auto key = [&](int i) {
    return owns(i) ? key_of(ordered_bits(logits[i]), i * kTeam + thread) : 0;
  };
  ExpertChoice* choices = routing.choices + size_t(row) * routing.plan.row_terms;
  if (live) copy_input(routing, row);
  if (live && thread == kTeam - 1) {
    const float logit = routing.logit(row, count);
    routing.scales[row] = routing.x.scale(row);
    choices[used] = {count, 1 / (1 + expf(-logit))};
  }

  Key greatest = 0;
#pragma unroll
  for (int i = 0; i < kOwn && owns(i); ++i) greatest = max(greatest, key(i));
  team.keys[thread] = greatest;
  if (thread == 0) team.candidates = 0;
  __syncthreads();
  if (owns(0) && rank_among(greatest, team.keys, kTeam) == used - 1) team.bar = greatest;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kOwn && owns(i); ++i) {
    if (key(i) >= team.bar) team.keys[atomicAdd(&team.candidates, 1)] = key(i);
  }
  __syncthreads();
  for (int i = thread; i < team.candidates; i += kTeam) {
    const int rank = rank_among(team.keys[i], team.keys, team.candidates);
    if (rank < used) team.chosen[rank] = team.keys[i];
  }
  __syncthreads();
  if (!live || thread >= used) return;
  const auto share = [&](int k) {
    return expf(logit_of(team.chosen[k]) - logit_of(team.chosen[0]));
  };
  float total = 0;
  for (int k = 0; k < used; ++k) total = __fadd_rn(total, share(k));
  choices[thread] = {expert_of(team.chosen[thread]), share(thread) / total};
}

// A counting sort by one block. An expert's runs follow one another, so that they find its weights
// in the cache; the order of the experts is free, which saves a scan.
__device__ void place_terms(const Routing& routing) {
  __shared__ int next_place[ExpertsShape::kMaxCount + 1];  // at first, how many an expert needs
  __shared__ int places, runs;
  const ExpertsPlan& plan = routing.plan;
  const int thread = threadIdx.y * kTeam + threadIdx.x, threads = blockDim.y * kTeam;
  const int terms = *routing.rows * plan.row_terms;

  for (int expert = thread; expert <= plan.shared_expert; expert += threads) next_place[expert] = 0;
  if (thread == 0) places = runs = 0;
  __syncthreads();
#pragma unroll 4
  for (int term = thread; term < terms; term += threads) {
    atomicAdd(&next_place[routing.choices[term].expert], 1);
  }
  __syncthreads();
  for (int expert = thread; expert <= plan.shared_expert; expert += threads) {
    const int own = next_place[expert];
    if (own == 0) continue;
    const int first = next_place[expert] = atomicAdd(&places, own);
    ExpertRun* run = plan.runs + atomicAdd(&runs, divide_up(own, plan.run_places));
    for (int done = 0; done < own; done += plan.run_places) {
      *run++ = {expert, first + done, min(plan.run_places, own - done)};
    }
  }
  __syncthreads();
  for (int run = runs + thread; run < plan.run_count; run += threads) plan.runs[run] = {};
  for (int term = thread; term < terms; term += threads) {
    const int row = term / plan.row_terms;
    const ExpertChoice choice = routing.choices[term];
    const TermPlace place{row, term, routing.scales[row], choice.weight};
    plan.places[atomicAdd(&next_place[choice.expert], 1)] = place;
  }
}

// A block that has all the rows also places their terms.
__global__ void __launch_bounds__(kTeam* kTeams) choose_experts_kernel(Routing routing) {
  __shared__ TeamMemory teams[kTeams];
  allow_next_kernel();
  await_previous_kernel();
  choose(routing, blockIdx.x * kTeams + threadIdx.y, teams[threadIdx.y]);
  if (gridDim.x == 1) place_terms(routing);
}

__global__ void __launch_bounds__(kTeam* kTeams) place_terms_kernel(Routing routing) {
  allow_next_kernel();
  await_previous_kernel();
  place_terms(routing);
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
  const dim3 threads(kTeam, std::min(count.bound, kTeams));
  context_.launch(choose_experts_kernel, {divide_up(count.bound, kTeams), threads}, routing);
  if (count.bound > kTeams) context_.launch(place_terms_kernel, {1, threads}, routing);
}

}  // namespace lockstep::cuda
