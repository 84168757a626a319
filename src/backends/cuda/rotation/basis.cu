#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>
#include <utility>

#include "backends/cuda/overlap.cuh"
#include "backends/cuda/rotation/basis.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kSpan = Rotation::kSpan;
constexpr int kWarps = 8;
constexpr int kMostFewRows = 32;  // that get a warp for each span

// A warp takes one span of a batch of rows.
template <int kLanes, bool kBytes>
__global__ void __launch_bounds__(kWarps* kWarpSize, 2)
    rotate_rows(Rotation rotation, OperandView x, const int* live, int first_row, int end_row) {
  using Span = RotatedSpan<kLanes>;
  allow_next_kernel();
  const int batches = divide_up(end_row - first_row, Span::kRows);
  const int task = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  const int span = task / batches, row = first_row + task % batches * Span::kRows;
  end_row = min(end_row, *live);
  if (span * kSpan >= x.width || row >= end_row) return await_previous_kernel();
  prefetch_factors(rotation, span);
  await_previous_kernel();
  const Span rotated(rotation, x, span, row, end_row);
  if constexpr (kBytes) {
    rotated.store_bytes();
  } else {
    rotated.store();
  }
}

DeviceArray<uint16_t> output_signs() {
  std::vector<uint16_t> bits(kSpan);
  for (int place = 0; place < kSpan; ++place) {
    bits[place] = hadamard::kOutputSigns[OperandView::column_at(place)] < 0 ? 0x8000 : 0;
  }
  return DeviceArray<uint16_t>(bits);
}

// The power of two by which x / t is stored smaller. It undoes the scales' geometric mean, so that
// the copy has about the operand's range whatever their size.
float shrinkage(std::span<const float> scales) {
  if (scales.empty()) return 1;
  double sum = 0;
  for (const float scale : scales) sum += std::log2(std::abs(scale));
  return std::exp2(-std::round(sum / scales.size()));
}

}  // namespace

struct Basis::Memory {
  int width = 0;
  DeviceArray<half> values;
  DeviceArray<unsigned> arrivals;
  std::unique_ptr<OperandBytes> bytes;
  const OperandHistory* holder = nullptr;

  void reserve(const Context& context, int columns) {
    if (columns <= width) return;
    const Capacity& capacity = context.capacity();
    const size_t rows = round_up(std::max(capacity.rows, capacity.outputs), 128);
    *this = {};  // so that the old and the new never exist together
    width = columns;
    values = DeviceArray<half>(rows * width);
    arrivals = DeviceArray<unsigned>(rows * width / kSpan);
    if (prompts_take_bytes(context.routes())) {
      bytes = std::make_unique<OperandBytes>(capacity.rows, width);
    }
  }
};

struct Basis::Registry {
  std::map<Copy, Memory> copies;
  DeviceArray<uint16_t> signs = output_signs();
  std::map<std::tuple<int64_t, Copy, Precision, std::vector<float>>, std::unique_ptr<Basis>> bases;
};

bool same_basis(const Tensor& a, const Tensor& b) {
  return traits(a.type).rotated == traits(b.type).rotated && a.column_scales == b.column_scales;
}

const Basis* Basis::of(Context& context, const Tensor& weights, Copy copy, Precision precision) {
  if (!traits(weights.type).rotated) return nullptr;
  Registry& registry = context.shared<Registry>();
  auto& basis = registry.bases[{weights.columns, copy, precision, weights.column_scales}];
  if (!basis) {
    basis.reset(new Basis(context, weights, registry.copies[copy],
                          reinterpret_cast<const uint4*>(registry.signs.data()), precision));
  }
  return basis.get();
}

Basis::Basis(Context& context, const Tensor& weights, Memory& memory, const uint4* signs,
             Precision precision)
    : context_(context),
      memory_(memory),
      signs_(signs),
      precision_(precision),
      width_(weights.columns),
      unit_(shrinkage(weights.column_scales) / OperandView::kShrink) {
  memory.reserve(context, width_);
  // The values come shrunk, and OperandView::narrow() shrinks them again.
  const float common = hadamard::kFactor / (OperandView::kShrink * OperandView::kShrink * unit_);
  std::vector<float> factors(width_);
  for (int place = 0; place < width_; ++place) {
    const int column = OperandView::column_at(place);
    const float scale = weights.column_scales.empty() ? 1 : weights.column_scales[column];
    factors[place] = hadamard::kInputSigns[column % kSpan] * common / scale;
  }
  factors_ = DeviceArray<float>(factors);
}

// What the copy holds of `x` counts only within a step, since a graph replays a step's launches
// whatever came before.
RotatedRows& Basis::claim(const OperandView& x) const {
  RotatedRows& held = x.history->rotated;
  if (held.basis != this || held.step != context_.steps() || memory_.holder != x.history) {
    held = {.basis = this, .step = context_.steps()};
    memory_.holder = x.history;
  }
  return held;
}

Rotation Basis::rotation() const {
  return {memory_.values.data(), factors_.data(), signs_, memory_.arrivals.data(),
          precision_ == Precision::kBytes ? memory_.bytes->view(context_.prompts()) : ByteView{}};
}

void Basis::launch(const OperandView& x, const int* live, int first_row, int end_row) const {
  const Prompts prompts = context_.prompts();
  const auto start = [&](auto kernel, int batch, int first, int end) {
    if (first >= end) return;
    const int tasks = divide_up(end - first, batch) * (width_ / kSpan);
    context_.launch(kernel, {dim3(divide_up(tasks, kWarps)), kWarps * kWarpSize}, rotation(), x,
                    live, first, end);
  };
  if (precision_ == Precision::kBytes && prompts.rows > 0) {
    start(rotate_rows<4, true>, RotatedSpan<4>::kRows, prompts.first_row, end_row);
    end_row = prompts.first_row;
  }
  if (end_row - first_row <= kMostFewRows) {
    start(rotate_rows<kWarpSize, false>, 1, first_row, end_row);
  } else {
    start(rotate_rows<4, false>, RotatedSpan<4>::kRows, first_row, end_row);
  }
}

OperandView Basis::rotate(const OperandView& x, RowCount count) const {
  const Basis** hint = std::exchange(x.history->hint, nullptr);
  if (hint && x.history->hint_step == context_.steps()) *hint = this;

  const Prompts prompts = context_.prompts();
  const int boundary = prompts.rows > 0 ? prompts.first_row : count.bound;
  RotatedRows& held = claim(x);
  launch(x, count.live, held.replies ? boundary : 0, held.prompts ? boundary : count.bound);
  held.replies = held.prompts = true;

  OperandView copy = x;
  copy.data = memory_.values.data();
  copy.unit = unit_;
  copy.bytes = memory_.bytes.get();
  copy.history = nullptr;
  if (precision_ == Precision::kBytes) copy.bytes->set_held(prompts);
  return copy;
}

const OperandView& RotationHint::watch(const OperandView& out) {
  if (admitted_) {
    out.history->hint = &basis_;
    out.history->hint_step = context_.steps();
  }
  return out;
}

const Basis* RotationPromise::wanted(const OperandView& out, const OperandView& input) {
  const Basis* basis = out.history ? out.history->expected() : nullptr;
  const bool fits =
      basis && basis->width_ == out.width && basis->memory_.values.data() != input.data;
  return fits ? basis : nullptr;
}

Rotation RotationPromise::of_step(const OperandView& out, const OperandView& input) {
  const Basis* basis = wanted(out, input);
  if (!basis) return {};
  const bool has_prompts = basis->context_.prompts().rows > 0;
  if (has_prompts && basis->precision_ == Basis::Precision::kBytes) return {};
  RotatedRows& held = basis->claim(out);
  held.replies = true;
  held.prompts = has_prompts;
  return basis->rotation();
}

Rotation RotationPromise::of_prompt_bytes(const OperandView& out, const OperandView& input) {
  const Basis* basis = wanted(out, input);
  if (!basis || basis->precision_ != Basis::Precision::kBytes) return {};
  basis->claim(out).prompts = true;
  return basis->rotation();
}

}  // namespace lockstep::cuda
