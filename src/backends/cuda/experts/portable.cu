// The portable route: weights stay in the file's blocks.
#include <algorithm>
#include <vector>

#include "backends/cuda/activations.cuh"
#include "backends/cuda/experts/plan.cuh"
#include "backends/cuda/experts/products.h"
#include "backends/cuda/overlap.cuh"
#include "backends/cuda/projection/swiglu.cuh"
#include "formats/blocks.h"

namespace lockstep::cuda {
namespace {

// A block multiplies kRows rows of an expert by a run. A thread takes every kSlices-th piece of
// one.
constexpr int kRows = 8, kSlices = 16, kRun = ExpertProducts::kShortRun, kPiece = HalfRows::kPiece;
static_assert(kRun <= kSlices, "a thread finishes one place");

struct PlainExperts {
  const std::byte* bytes;
  DType type;
  int rows, columns;  // of one expert

  // Columns past the row's end are left as they are.
  __device__ void decode_piece(size_t row, int first, float (&weights)[kPiece]) const {
    visit_block(type, [&]<class Block>(const Block*) {
      const Block* blocks =
          reinterpret_cast<const Block*>(bytes) + row * (columns / Block::kValues);
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        if constexpr (Block::kValues > 1) {
          weights[i] =
              blocks[first / Block::kValues].value((first & (Block::kValues - kPiece)) + i);
        } else if (first + i < columns) {
          weights[i] = blocks[first + i].value(0);
        }
      }
    });
  }
};

struct PlainWeights {
  PlainExperts gate, up, down;
};

// Thread (p, r) gets the product of the block's row r with the run's place p, if both exist.
__device__ __attribute__((noinline)) float multiply_run(PlainExperts matrix, int expert, int row,
                                                        const half* const* inputs, int places) {
  __shared__ float slices[kRows][kRun][kSlices + 1];
  float sums[kRun] = {};
  for (int first = threadIdx.x * kPiece; row < matrix.rows && first < matrix.columns;
       first += kSlices * kPiece) {
    float weights[kPiece] = {};
    matrix.decode_piece(size_t(expert) * matrix.rows + row, first, weights);
#pragma unroll
    for (int place = 0; place < kRun && place < places; ++place) {
      struct alignas(16) Piece {
        half values[kPiece];
      };
      const Piece x = *reinterpret_cast<const Piece*>(inputs[place] + HalfRows::place_of(first));
#pragma unroll
      for (int i = 0; i < kPiece && first + i < matrix.columns; ++i) {
        sums[place] = fmaf(weights[i], __half2float(x.values[i]), sums[place]);
      }
    }
  }
  __syncthreads();
#pragma unroll
  for (int place = 0; place < kRun; ++place) slices[threadIdx.y][place][threadIdx.x] = sums[place];
  __syncthreads();
  float sum = 0;
  for (int i = 0; i < kSlices; ++i) sum += slices[threadIdx.y][threadIdx.x % kRun][i];
  return sum;
}

// From the inputs to the hidden values if `gated`, and else from those to the terms.
__global__ void __launch_bounds__(kRows* kSlices)
    plain_experts_kernel(ExpertsPlan plan, PlainWeights routed, PlainWeights shared, bool gated) {
  __shared__ const half* inputs[kRun];
  allow_next_kernel();
  await_previous_kernel();
  const ExpertRun run = plan.runs[blockIdx.x];
  if (run.places == 0) return;
  const bool is_shared = run.expert == plan.shared_expert;
  const PlainWeights weights = is_shared ? shared : routed;
  const int expert = is_shared ? 0 : run.expert, row = blockIdx.y * kRows + threadIdx.y;
  const bool finishes = threadIdx.x < run.places;
  const int index = run.first_place + threadIdx.x;
  const TermPlace place = finishes ? plan.places[index] : TermPlace{};
  if (finishes && threadIdx.y == 0) {
    inputs[threadIdx.x] = gated ? plan.inputs.at(place.row, 0) : plan.hidden.at(index, 0);
  }
  __syncthreads();

  if (gated) {
    const float gate = place.scale * multiply_run(weights.gate, expert, row, inputs, run.places);
    const float up = place.scale * multiply_run(weights.up, expert, row, inputs, run.places);
    if (finishes && row < weights.up.rows) {
      *plan.hidden.at(index, row) = OperandView::narrow(swiglu(gate, up));
    }
  } else {
    const float sum = multiply_run(weights.down, expert, row, inputs, run.places);
    if (finishes && row < plan.width) {
      plan.term(place.term)[row] = sum * (place.weight / OperandView::kShrink);
    }
  }
}

class PortableProducts final : public ExpertProducts {
 public:
  PortableProducts(Context& context, const ExpertsSpec& spec)
      : context_(context),
        routed_(load(spec.routed, spec.shape.count)),
        shared_(load(spec.shared, 1)) {}

  std::string_view route() const override { return kPortableRoute; }
  int run_places(int /*rows*/) const override { return kRun; }
  std::array<bool, 2> splits_terms() const override { return {}; }

  void multiply(const ExpertsPlan& plan) const override {
    for (const bool gated : {true, false}) {
      const int rows = gated ? std::max(routed_.up.rows, shared_.up.rows) : plan.width;
      context_.launch(plain_experts_kernel,
                      {dim3(plan.run_count, divide_up(rows, kRows)), dim3(kSlices, kRows)}, plan,
                      routed_, shared_, gated);
    }
  }

 private:
  PlainWeights load(const ExpertWeights& weights, int experts) {
    const auto upload = [&](const Tensor& matrix) {
      return PlainExperts{arrays_.emplace_back(matrix.bytes).data(), matrix.type,
                          static_cast<int>(matrix.rows / experts),
                          static_cast<int>(matrix.columns)};
    };
    return {upload(weights.gate), upload(weights.up), upload(weights.down)};
  }

  Context& context_;
  std::vector<DeviceArray<std::byte>> arrays_;
  PlainWeights routed_, shared_;
};

}  // namespace

std::unique_ptr<ExpertProducts> make_portable_products(Context& context, const ExpertsSpec& spec) {
  return std::make_unique<PortableProducts>(context, spec);
}

}  // namespace lockstep::cuda
