// The exact top blocks of each row, by a radix search. Both routes use it.
//
// A block's rank is its score's bits, followed by its distance from the last block. Ranks differ,
// so there is one answer. The search stops at the first digit that parts the picks from the rest.
#include "backends/cuda/overlap.cuh"
#include "backends/cuda/sparse/layer.cuh"

namespace lockstep::cuda::attention {
namespace {

constexpr int kThreads = 512;
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
constexpr int kOwnBins = kBins / kThreads;

// Over the threads before this one. A barrier must lie between two calls.
__device__ int sum_before(int value) {
  __shared__ int sums[2][kThreads];
  const int thread = threadIdx.x;
  int sum = value;
  for (int distance = 1, side = 0; distance < kThreads; distance *= 2, side ^= 1) {
    sums[side][thread] = sum;
    __syncthreads();
    if (thread >= distance) sum += sums[side][thread - distance];
  }
  return sum - value;
}

class Ranks {
 public:
  __device__ Ranks(const float* scores, int count)
      : scores_(reinterpret_cast<const uint4*>(scores)),
        count_(count),
        low_bits_(std::bit_width(unsigned(count))) {}

  // No score is negative.
  __device__ int bits() const { return 31 + low_bits_; }

  // Calls visit(block, rank) for this thread's blocks.
  template <class Visit>
  __device__ void for_each(const Visit& visit) const {
#pragma unroll 4
    for (int first = 4 * threadIdx.x; first < count_; first += 4 * kThreads) {
      const uint4 four = scores_[first / 4];
      const uint32_t scores[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int later = count_ - 1 - first - i;
        if (later >= 0) visit(first + i, uint64_t{scores[i]} << low_bits_ | later);
      }
    }
  }

 private:
  const uint4* scores_;
  int count_;
  int low_bits_;
};

// The `wanted` best ranks are this or more, and no others are.
__device__ uint64_t find_bar(const Ranks& ranks, int wanted) {
  __shared__ int bins[kBins];  // from the largest digit down
  __shared__ int found_bin, found_before, found_count;
  const int first_bin = threadIdx.x * kOwnBins;
  uint64_t prefix = 0;
  for (int shift = ranks.bits();;) {
    const int bits = min(kDigitBits, shift);
    const int largest = (1 << bits) - 1;
    shift -= bits;
    for (int i = 0; i < kOwnBins; ++i) bins[first_bin + i] = 0;
    __syncthreads();
    ranks.for_each([&](int, uint64_t rank) {
      if (rank >> shift >> bits == prefix) atomicAdd(&bins[~(rank >> shift) & largest], 1);
    });
    __syncthreads();
    int own = 0;
    for (int i = 0; i < kOwnBins; ++i) own += bins[first_bin + i];
    int before = sum_before(own);
    for (int bin = first_bin; bin < first_bin + kOwnBins; before += bins[bin++]) {
      if (before >= wanted || before + bins[bin] < wanted) continue;
      found_bin = bin;
      found_before = before;
      found_count = bins[bin];
    }
    __syncthreads();
    prefix = prefix << bits | (largest - found_bin);
    wanted -= found_before;
    if (wanted == found_count) return prefix << shift;
  }
}

// Blocks: rows. The picks lie thread after thread, an order that follows from the row alone.
__global__ void __launch_bounds__(kThreads) select_rows(IndexView index, Scores scores) {
  allow_next_kernel();
  const int row = scores.first_row + blockIdx.x;
  if (row >= index.step.counts->rows) return await_previous_kernel();
  const Sight sight = index.sight(row);
  await_previous_kernel();
  if (!sight.drops()) return;
  const Ranks ranks(scores.row(row), sight.complete);
  const uint64_t bar = find_bar(ranks, sight.picked);
  int own = 0;
  ranks.for_each([&](int, uint64_t rank) { own += rank >= bar ? 1 : 0; });
  int* picks = index.picks_of(row) + sum_before(own);
  if (own == 0) return;
  ranks.for_each([&](int block, uint64_t rank) {
    if (rank >= bar) *picks++ = block;
  });
}

}  // namespace

void select_blocks(Context& context, const IndexView& index, const Scores& scores) {
  context.launch(select_rows, {dim3(scores.end_row - scores.first_row), dim3(kThreads)}, index,
                 scores);
}

}  // namespace lockstep::cuda::attention
