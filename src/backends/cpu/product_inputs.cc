#include "backends/cpu/product_inputs.h"

#include <algorithm>

#include "formats/hadamard.h"

namespace lockstep::cpu {

ProductInputs::ProductInputs(Context& context, std::span<const Tensor> matrices)
    : context_(context), rotated_(matrices.size()) {
  for (size_t i = 0; i < matrices.size(); ++i) {
    const Tensor& matrix = matrices[i];
    if (!traits(matrix.type).rotated) continue;
    auto rotation = std::ranges::find(rotations_, matrix.column_scales, &Rotation::column_scales);
    if (rotation == rotations_.end()) {
      const int width = static_cast<int>(matrix.columns);
      const auto scratch = context.rotated.try_emplace({width, rotations_.size()}, context.kernels,
                                                       context.arena, context.capacity.rows, width);
      rotation = rotations_.insert(rotation, {matrix.column_scales, &scratch.first->second});
    }
    rotated_[i] = rotation->out;
  }
}

void ProductInputs::prepare(const HostOperand& x, int rows) {
  x_ = &x;
  const int spans = x.floats().width() / hadamard::kSize;
  for (const Rotation& rotation : rotations_) {
    context_.pool.for_each(int64_t{rows} * spans, [&](int64_t index, int) {
      const int row = static_cast<int>(index / spans);
      const int first = static_cast<int>(index % spans) * hadamard::kSize;
      context_.kernels.rotate(x.floats().row(row), rotation.column_scales, first, *rotation.out,
                              row);
    });
  }
}

}  // namespace lockstep::cpu
