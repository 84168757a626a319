// Weights on the device, in the layout of the route that multiplies by them.
#pragma once

#include <memory>
#include <span>

#include "backends/cuda/context.h"

namespace lockstep::cuda {

struct OperandView;
struct RowsView;
struct ResidualTarget;

// How many rows of an operand are in use.
struct RowCount {
  int bound;
  const int* live;  // on the device

  static RowCount rows(const Context& context) {
    return {context.bounds().rows, &context.step().counts->rows};
  }
  static RowCount outputs(const Context& context) {
    return {context.bounds().outputs, &context.step().counts->outputs};
  }
};

// Whether --prefill-activations 8 applies to a matrix. If so, it multiplies only a step's own rows.
enum class Arithmetic { kAny, kSixteenBits };

// Parts of equal width, one below the other.
class Matrix {
 public:
  virtual ~Matrix() = default;

  virtual std::string_view route() const = 0;

  // out = W x + bias, where `bias` may be null.
  virtual void multiply(const OperandView& x, RowCount count, const float* bias,
                        const RowsView& out) const = 0;

  // Sets the residual of each row of the step to the row of W that its token names.
  virtual void embed(const ResidualTarget& target) const = 0;
};

// Whether these parts take the tensor-core route.
bool packs(const Routes& routes, std::span<const Tensor> parts);

std::unique_ptr<Matrix> load_matrix(Context& context, std::span<const Tensor> parts,
                                    Arithmetic arithmetic = Arithmetic::kAny);

size_t matrix_bytes(const Routes& routes, const TensorInfo& part);

}  // namespace lockstep::cuda
