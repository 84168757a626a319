// The ops that read weight matrices. A task is one strip of weights for one band of rows.
#include <algorithm>
#include <array>
#include <vector>

#include "backends/cpu/ops.h"
#include "backends/cpu/product_inputs.h"
#include "base/error.h"
#include "formats/hadamard.h"

namespace lockstep::cpu {
namespace {

// A strip's results are spread over the rows, where the processor's own prefetcher cannot follow.
void prefetch_strip(const HostRows& out, RowRange rows, int column) {
  for (int row = rows.first; row < rows.first + rows.count; ++row) {
    __builtin_prefetch(out.row(row) + column, 1, 2);
    __builtin_prefetch(out.row(row) + column + kStrip / 2, 1, 2);
  }
}

// Sets out = start + W x in the strip's columns, which begin at `column`. Row r starts from
// start + r x start_pitch.
void write_strip(const Kernels& kernels, const Matrix& weights, int strip, const HostOperand& x,
                 RowRange rows, const float* start, size_t start_pitch, HostRows& out, int column) {
  prefetch_strip(out, rows, column);
  StripSums sums;
  kernels.multiply(weights, strip, x, rows, sums);
  const int count = std::min(kStrip, weights.rows() - strip * kStrip);
  for (int i = 0; i < rows.count; ++i) {
    const int row = rows.first + i;
    kernels.add(sums.rows[i], start + row * start_pitch, count, out.row(row) + column);
  }
}

class HostProjection final : public HostOp<Projection> {
 public:
  HostProjection(Context& context, std::span<const Tensor> parts, std::span<const float> bias)
      : HostOp(context), inputs_(context, parts), bias_(bias.begin(), bias.end()) {
    int columns = 0;
    for (const Tensor& tensor : parts) {
      parts_.push_back({Matrix(tensor, context.arena, context.pool), strips_, columns});
      strips_ += parts_.back().weights.strips();
      columns += parts_.back().weights.rows();
    }
    bias_.resize(columns);
  }

  void run(const Step& step, const Operand& x, Rows& out) override {
    inputs_.prepare(host(x), step.rows());
    for_each_strip(pool(), strips_, step.rows(), [&](int index, RowRange rows) {
      const Part& part = *(std::ranges::upper_bound(parts_, index, {}, &Part::first_strip) - 1);
      const int strip = index - part.first_strip;
      const int column = part.first_column + strip * kStrip;
      const HostOperand& in = inputs_.of(&part - parts_.data());
      write_strip(kernels(), part.weights, strip, in, rows, &bias_[column], 0, host(out), column);
    });
  }

 private:
  struct Part {
    Matrix weights;
    int first_strip;
    int first_column;  // of the output
  };

  ProductInputs inputs_;
  std::vector<Part> parts_;
  std::vector<float> bias_;
  int strips_ = 0;
};

class HostGatedProjection final : public HostOp<GatedProjection> {
 public:
  HostGatedProjection(Context& context, const Tensor& gate, const Tensor& up)
      : HostOp(context),
        inputs_(context, std::array{gate, up}),
        gate_(gate, context.arena, context.pool),
        up_(up, context.arena, context.pool) {}

  void run(const Step& step, const Operand& x, Operand& out) override {
    inputs_.prepare(host(x), step.rows());
    for_each_strip(pool(), gate_.strips(), step.rows(), [&](int strip, RowRange rows) {
      prefetch_strip(host(out).floats(), rows, strip * kStrip);
      StripSums gate;
      StripSums up;
      kernels().multiply(gate_, strip, inputs_.of(0), rows, gate);
      kernels().multiply(up_, strip, inputs_.of(1), rows, up);
      kernels().gate(gate, up, strip, rows, host(out));
    });
  }

 private:
  ProductInputs inputs_;
  Matrix gate_;
  Matrix up_;
};

class HostResidualProjection final : public HostOp<ResidualProjection> {
 public:
  HostResidualProjection(Context& context, const Tensor& weights, const Norm& norm)
      : HostOp(context),
        inputs_(context, {&weights, 1}),
        weights_(weights, context.arena, context.pool),
        norm_(padded(norm)) {}

  void run(const Step& step, const Operand& x, Rows& residual, Operand& normed) override {
    HostRows& stream = host(residual);
    inputs_.prepare(host(x), step.rows());
    const HostOperand& in = inputs_.of(0);
    for_each_strip(pool(), weights_.strips(), step.rows(), [&](int strip, RowRange rows) {
      const int column = strip * kStrip;
      write_strip(kernels(), weights_, strip, in, rows, stream.row(0) + column, stream.pitch(),
                  stream, column);
    });
    pool().for_each(step.rows(),
                    [&](int row, int) { kernels().normalize(stream, row, norm_, host(normed)); });
  }

 private:
  ProductInputs inputs_;
  Matrix weights_;
  Norm norm_;
};

struct HostTokenTable final : TokenTable {
  HostTokenTable(Context& context, const Tensor& tensor)
      : weights(tensor, context.arena, context.pool), column_scales(tensor.column_scales) {}

  Matrix weights;  // a copy of it shares the tiles
  std::vector<float> column_scales;
};

const HostTokenTable& host_table(const TokenTable& table) {
  return static_cast<const HostTokenTable&>(table);
}

class HostEmbedding final : public HostOp<Embedding> {
 public:
  HostEmbedding(Context& context, const TokenTable& table, const Norm& norm)
      : HostOp(context), weights_(host_table(table).weights), norm_(padded(norm)) {
    const TypeTraits& type = traits(weights_.type());
    if (type.rotated) fail("an embedding table cannot have the rotated type {}", type.name);
  }

  void run(const Step& step, Rows& residual, Operand& normed) override {
    pool().for_each(step.rows(), [&](int row, int) {
      weights_.decode_row(step.tokens[row], host(residual).row(row));
      kernels().normalize(host(residual), row, norm_, host(normed));
    });
  }

 private:
  Matrix weights_;
  Norm norm_;
};

class HostHead final : public HostOp<Head> {
 public:
  HostHead(Context& context, const TokenTable& table)
      : HostOp(context),
        weights_(host_table(table).weights),
        column_scales_(host_table(table).column_scales),
        wanted_(context.kernels, context.arena, context.capacity.outputs, weights_.columns()) {}

  void run(const Step& step, const Operand& x, Rows& logits) override {
    static constexpr float kNoBias[kStrip] = {};
    const int outputs = static_cast<int>(step.outputs.size());
    for (int i = 0; i < outputs; ++i) take_row(i, host(x), step.outputs[i].row);
    for_each_strip(pool(), weights_.strips(), outputs, [&](int strip, RowRange rows) {
      write_strip(kernels(), weights_, strip, wanted_, rows, kNoBias, 0, host(logits),
                  strip * kStrip);
    });
  }

 private:
  void take_row(int output, const HostOperand& x, int row) {
    if (!traits(weights_.type()).rotated) return wanted_.copy_row(output, x, row);
    for (int first = 0; first < weights_.columns(); first += hadamard::kSize) {
      kernels().rotate(x.floats().row(row), column_scales_, first, wanted_, output);
    }
  }

  Matrix weights_;
  std::vector<float> column_scales_;
  HostOperand wanted_;
};

}  // namespace

std::unique_ptr<Projection> make_projection(Context& context, std::span<const Tensor> parts,
                                            std::span<const float> bias) {
  return std::make_unique<HostProjection>(context, parts, bias);
}

std::unique_ptr<GatedProjection> make_gated_projection(Context& context, const Tensor& gate,
                                                       const Tensor& up) {
  return std::make_unique<HostGatedProjection>(context, gate, up);
}

std::unique_ptr<ResidualProjection> make_residual_projection(Context& context,
                                                             const Tensor& weights,
                                                             const Norm& norm) {
  return std::make_unique<HostResidualProjection>(context, weights, norm);
}

std::shared_ptr<const TokenTable> make_token_table(Context& context, const Tensor& weights) {
  return std::make_shared<HostTokenTable>(context, weights);
}

std::unique_ptr<Embedding> make_embedding(Context& context, const TokenTable& table,
                                          const Norm& norm) {
  return std::make_unique<HostEmbedding>(context, table, norm);
}

std::unique_ptr<Head> make_head(Context& context, const TokenTable& table) {
  return std::make_unique<HostHead>(context, table);
}

}  // namespace lockstep::cpu
