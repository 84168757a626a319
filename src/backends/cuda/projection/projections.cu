// The projection ops. What a route cannot fuse is multiplied into scratch memory and finished by a
// second kernel.
#include <algorithm>
#include <array>

#include "backends/cuda/ops.h"
#include "backends/cuda/projection/packed_matrix.cuh"
#include "backends/cuda/projection/plain_matrix.h"
#include "backends/cuda/projection/swiglu.cuh"
#include "backends/cuda/rotation/basis.cuh"

namespace lockstep::cuda {
namespace {

bool takes_packed(const Routes& routes, const TensorInfo& part) {
  return routes.admits(Route::kTensorGemm, part) || routes.admits(Route::kWarpGemm, part);
}

const Basis* basis_of(Context& context, const Tensor& weights, Basis::Copy copy,
                      Arithmetic arithmetic = Arithmetic::kAny) {
  const bool bytes = arithmetic == Arithmetic::kAny && prompts_take_bytes(context.routes());
  return Basis::of(context, weights, copy,
                   bytes ? Basis::Precision::kBytes : Basis::Precision::kHalves);
}

OperandView in_basis(const Basis* basis, const OperandView& x, RowCount count) {
  return basis ? basis->rotate(x, count) : x;
}

// Any parts: a product for each run of them that shares a basis.
class StackedMatrix final : public Matrix {
 public:
  StackedMatrix(Context& context, std::span<const Tensor> parts, Arithmetic arithmetic) {
    int first_output = 0;
    for (auto first = parts.begin(), end = first; first != parts.end(); first = end) {
      end = std::find_if(first + 1, parts.end(),
                         [&](const Tensor& part) { return !same_basis(part, *first); });
      runs_.push_back(load(context, {first, end}, arithmetic, first_output));
      for (const Tensor& part : std::span(first, end)) first_output += part.rows;
    }
  }

  std::string_view route() const override { return runs_.front().matrix->route(); }

  void multiply(const OperandView& x, RowCount count, const float* bias,
                const RowsView& out) const override {
    for (const Run& run : runs_) {
      run.matrix->multiply(in_basis(run.basis, x, count), count, bias ? bias + run.shift : nullptr,
                           {out.data + run.shift, out.width});
    }
  }

  void embed(const ResidualTarget& target) const override { runs_.front().matrix->embed(target); }

 private:
  struct Run {
    std::unique_ptr<Matrix> matrix;
    const Basis* basis;
    int shift;  // of its outputs. A packed matrix stores aligned pairs, so it shifts them itself
  };

  static Run load(Context& context, std::span<const Tensor> parts, Arithmetic arithmetic,
                  int first_output) {
    constexpr auto kCopy = Basis::Copy::kSublayerInput;
    if (!packs(context.routes(), parts)) {
      return {load_plain_matrix(context, parts),
              basis_of(context, parts[0], kCopy, Arithmetic::kSixteenBits), first_output};
    }
    return {std::make_unique<PackedMatrix>(context, parts, PackedMatrix::Order::kStacked,
                                           arithmetic, first_output),
            basis_of(context, parts[0], kCopy, arithmetic), 0};
  }

  std::vector<Run> runs_;
};

// W x, in memory that all layers share.
class ScratchProduct {
 public:
  ScratchProduct(Context& context, std::span<const Tensor> parts)
      : context_(context),
        matrix_(load_matrix(context, parts)),
        scratch_(context.shared<Scratch>()) {
    for (const Tensor& part : parts) width_ += part.rows;
    const size_t size = size_t(context.capacity().rows) * width_;
    if (scratch_.size() < size) scratch_ = {DeviceArray<float>(size)};
  }

  std::string_view route() const { return matrix_->route(); }

  RowsView multiply(const Operand& x) const {
    const RowsView product{scratch_.data(), width_};
    matrix_->multiply(view(x), RowCount::rows(context_), nullptr, product);
    return product;
  }

 private:
  struct Scratch : DeviceArray<float> {};

  Context& context_;
  std::unique_ptr<Matrix> matrix_;
  Scratch& scratch_;
  int width_ = 0;
};

class MatrixProjection final : public Projection {
 public:
  MatrixProjection(Context& context, std::span<const Tensor> parts, std::span<const float> bias)
      : context_(context), matrix_(load_matrix(context, parts)), bias_(bias) {}

  std::string_view route() const override { return matrix_->route(); }
  void run(const Step& /*step*/, const Operand& x, Rows& out) override {
    matrix_->multiply(view(x), RowCount::rows(context_), bias_.data(), view(out));
  }

 private:
  Context& context_;
  std::unique_ptr<Matrix> matrix_;
  DeviceArray<float> bias_;
};

class FusedGated final : public GatedProjection {
 public:
  FusedGated(Context& context, std::span<const Tensor> parts)
      : context_(context),
        matrix_(context, parts, PackedMatrix::Order::kInterleaved),
        basis_(basis_of(context, parts[0], Basis::Copy::kSublayerInput)),
        hint_(context) {}

  std::string_view route() const override { return matrix_.route(); }
  void run(const Step& /*step*/, const Operand& x, Operand& out) override {
    const OperandView input = in_basis(basis_, view(x), RowCount::rows(context_));
    matrix_.multiply_gated(input, hint_.watch(view_to_fill(out)));
  }

 private:
  Context& context_;
  PackedMatrix matrix_;
  const Basis* basis_;
  RotationHint hint_;
};

__global__ void swiglu_kernel(RowsView product, const int* rows, OperandView out) {
  allow_next_kernel();
  await_previous_kernel();
  const int row = blockIdx.y;
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= *rows || column >= out.width) return;
  out.store(row, column, swiglu(product.row(row)[column], product.row(row)[out.width + column]));
}

class UnfusedGated final : public GatedProjection {
 public:
  UnfusedGated(Context& context, std::span<const Tensor> parts)
      : context_(context), product_(context, parts) {}

  std::string_view route() const override { return product_.route(); }
  void run(const Step& /*step*/, const Operand& x, Operand& out) override {
    const RowsView product = product_.multiply(x);
    const RowCount count = RowCount::rows(context_);
    const OperandView target = view_to_fill(out);
    context_.launch(swiglu_kernel, {dim3(divide_up(target.width, 256), count.bound), 256}, product,
                    count.live, target);
  }

 private:
  Context& context_;
  ScratchProduct product_;
};

class FusedResidual final : public ResidualProjection {
 public:
  FusedResidual(Context& context, const Tensor& weights, const Norm& norm)
      : context_(context),
        matrix_(context, {&weights, 1}, PackedMatrix::Order::kStacked),
        basis_(basis_of(context, weights, Basis::Copy::kSublayerEnd)),
        hint_(context),
        norm_(norm) {}

  std::string_view route() const override { return matrix_.route(); }
  void run(const Step& /*step*/, const Operand& x, Rows& residual, Operand& normed) override {
    const OperandView input = in_basis(basis_, view(x), RowCount::rows(context_));
    const ResidualTarget target = norm_.target(residual, normed);
    hint_.watch(target.normed);
    matrix_.multiply_add(input, target);
  }

 private:
  Context& context_;
  PackedMatrix matrix_;
  const Basis* basis_;
  RotationHint hint_;
  DeviceNorm norm_;
};

struct Sum {
  RowsView first, second;

  __device__ float operator()(int row, int column) const {
    return first.row(row)[column] + second.row(row)[column];
  }
};

class UnfusedResidual final : public ResidualProjection {
 public:
  UnfusedResidual(Context& context, const Tensor& weights, const Norm& norm)
      : context_(context), product_(context, {&weights, 1}), norm_(norm) {}

  std::string_view route() const override { return product_.route(); }
  void run(const Step& /*step*/, const Operand& x, Rows& residual, Operand& normed) override {
    const RowsView product = product_.multiply(x);
    set_residual(context_, Sum{view(residual), product}, norm_.target(residual, normed));
  }

 private:
  Context& context_;
  ScratchProduct product_;
  DeviceNorm norm_;
};

}  // namespace

bool packs(const Routes& routes, std::span<const Tensor> parts) {
  int segments = 1;
  for (size_t i = 1; i < parts.size(); ++i) segments += parts[i].type != parts[i - 1].type;
  return segments <= PackedView::kMaxSegments && takes_packed(routes, parts[0]);
}

std::unique_ptr<Matrix> load_matrix(Context& context, std::span<const Tensor> parts,
                                    Arithmetic arithmetic) {
  return std::make_unique<StackedMatrix>(context, parts, arithmetic);
}

size_t matrix_bytes(const Routes& routes, const TensorInfo& part) {
  if (takes_packed(routes, part)) return PackedMatrix::bytes(part);
  // Experts are packed whatever the projections do.
  const size_t grouped = routes.admits(Route::kGroupedGemm, part) ? PackedMatrix::bytes(part) : 0;
  return std::max(part.size_bytes(), grouped);
}

std::unique_ptr<Projection> make_projection(Context& context, std::span<const Tensor> parts,
                                            std::span<const float> bias) {
  return std::make_unique<MatrixProjection>(context, parts, bias);
}

std::unique_ptr<GatedProjection> make_gated_projection(Context& context, const Tensor& gate,
                                                       const Tensor& up) {
  const std::array parts{gate, up};
  if (packs(context.routes(), parts) && gate.type == up.type && same_basis(gate, up)) {
    return std::make_unique<FusedGated>(context, parts);
  }
  return std::make_unique<UnfusedGated>(context, parts);
}

std::unique_ptr<ResidualProjection> make_residual_projection(Context& context,
                                                             const Tensor& weights,
                                                             const Norm& norm) {
  if (packs(context.routes(), {&weights, 1}) && weights.rows % 2 == 0) {
    return std::make_unique<FusedResidual>(context, weights, norm);
  }
  return std::make_unique<UnfusedResidual>(context, weights, norm);
}

}  // namespace lockstep::cuda
