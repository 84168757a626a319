// The two ends of a model: the embedding and the head.
#include "backends/cuda/ops.h"
#include "backends/cuda/projection/matrix.h"
#include "backends/cuda/projection/residual.cuh"

namespace lockstep::cuda {
namespace {

struct MatrixTable final : TokenTable {
  MatrixTable(Context& context, const Tensor& weights)
      : matrix(load_matrix(context, {&weights, 1}, Arithmetic::kSixteenBits)),
        type(weights.type),
        width(weights.columns) {}

  std::unique_ptr<Matrix> matrix;
  DType type;
  int width;
};

class TableEmbedding final : public Embedding {
 public:
  TableEmbedding(std::shared_ptr<const MatrixTable> table, const Norm& norm)
      : table_(std::move(table)), norm_(norm) {}

  std::string_view route() const override { return table_->matrix->route(); }
  void run(const Step& /*step*/, Rows& residual, Operand& normed) override {
    table_->matrix->embed(norm_.target(residual, normed));
  }

 private:
  std::shared_ptr<const MatrixTable> table_;
  DeviceNorm norm_;
};

// A block copies one group of one output's row.
__global__ void gather_outputs(DeviceStep step, OperandView from, OperandView to) {
  allow_next_kernel();
  const int output = blockIdx.y;
  const int row = output < step.counts->outputs ? step.outputs[output].row : -1;
  await_previous_kernel();
  if (row < 0) return;
  const int place = blockIdx.x * OperandView::kGroup + threadIdx.x;
  to.data[to.offset(output, place)] = from.data[from.offset(row, place)];
  if (threadIdx.x == 0) {
    to.squares[blockIdx.x * to.row_capacity + output] =
        from.squares[blockIdx.x * from.row_capacity + row];
  }
}

class TableHead final : public Head {
 public:
  TableHead(Context& context, std::shared_ptr<const MatrixTable> table)
      : context_(context),
        table_(std::move(table)),
        gathered_(context.capacity().outputs, table_->width) {}

  std::string_view route() const override { return table_->matrix->route(); }
  void run(const Step& /*step*/, const Operand& x, Rows& logits) override {
    const RowCount count = RowCount::outputs(context_);
    if (count.bound == 0) return;
    const OperandView from = view(x);
    const OperandView to =
        gathered_.view_to_fill(from.normed ? std::optional(from.epsilon) : std::nullopt);
    context_.launch(gather_outputs, {dim3(from.groups(), count.bound), OperandView::kGroup},
                    context_.step(), from, to);
    table_->matrix->multiply(to, count, nullptr, view(logits));
  }

 private:
  Context& context_;
  std::shared_ptr<const MatrixTable> table_;
  DeviceOperand gathered_;
};

}  // namespace

std::shared_ptr<const TokenTable> make_token_table(Context& context, const Tensor& weights) {
  return std::make_shared<MatrixTable>(context, weights);
}

DType type_of(const TokenTable& table) { return static_cast<const MatrixTable&>(table).type; }

std::unique_ptr<Embedding> make_embedding(Context& /*context*/,
                                          std::shared_ptr<const TokenTable> table,
                                          const Norm& norm) {
  return std::make_unique<TableEmbedding>(
      std::static_pointer_cast<const MatrixTable>(std::move(table)), norm);
}

std::unique_ptr<Head> make_head(Context& context, std::shared_ptr<const TokenTable> table) {
  return std::make_unique<TableHead>(context,
                                     std::static_pointer_cast<const MatrixTable>(std::move(table)));
}

}  // namespace lockstep::cuda
