// The mixture of experts. Each row is copied to a place for each of its experts, so that an
// expert's rows lie together. A task is one strip of one expert's weights, for all of those rows.
#include "ops/experts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numeric>
#include <vector>

#include "backends/cpu/ops.h"

namespace lockstep::cpu {
namespace {

// The same matrix, or a copy in which rows of zeros make each expert start a strip.
Tensor in_whole_strips(const Tensor& matrix, int experts) {
  const int64_t rows = matrix.rows / experts;
  if (rows % kStrip == 0) return matrix;
  const TensorInfo info{matrix.type, experts * round_up<int64_t>(rows, kStrip), matrix.columns};
  const auto bytes = std::make_shared<std::vector<std::byte>>(info.size_bytes());
  const size_t each = matrix.size_bytes() / experts;
  for (int expert = 0; expert < experts; ++expert) {
    std::ranges::copy(matrix.bytes.subspan(expert * each, each),
                      bytes->data() + expert * (bytes->size() / experts));
  }
  return {info, *bytes, bytes};
}

struct ExpertMatrices {
  ExpertMatrices(Context& context, const ExpertWeights& weights, int experts)
      : gate(in_whole_strips(weights.gate, experts), context.arena, context.pool),
        up(in_whole_strips(weights.up, experts), context.arena, context.pool),
        down(in_whole_strips(weights.down, experts), context.arena, context.pool),
        hidden_strips(gate.strips() / experts) {}

  Matrix gate;
  Matrix up;
  Matrix down;
  int hidden_strips;  // of one expert
};

// A row's experts, from its largest logit down.
struct RowChoice {
  std::array<int, ExpertsShape::kMaxUsed> experts;
  std::array<int, ExpertsShape::kMaxUsed> places;
  std::array<float, ExpertsShape::kMaxUsed> weights;
  float shared_weight;
};

// Neighbouring rows of some activations that pass through one expert.
struct ExpertRows {
  const ExpertMatrices* matrices;
  int expert;
  int first, end;
  const HostOperand* in;
  HostOperand* hidden;
  HostRows* out;

  template <class Work>
  void for_each_band(const Work& work) const {
    for (int row = first; row < end; row = round_up(row + 1, kBand)) {
      work(RowRange{row, std::min(end, round_up(row + 1, kBand)) - row});
    }
  }
};

struct ExpertsScratch {
  ExpertsScratch(Context& context, const ExpertsShape& shape, int width, int rows)
      : logits(context.arena, rows, shape.count),
        placed(context.kernels, context.arena, rows * shape.used, width),
        hidden(context.kernels, context.arena, rows * shape.used, shape.hidden),
        shared_hidden(context.kernels, context.arena, rows, shape.shared_hidden),
        sums(context.arena, rows, width),
        choices(rows),
        starts(shape.count) {
    runs.reserve(shape.count + divide_up(rows, kBand));
  }

  HostRows logits;
  HostOperand placed;  // the experts' inputs; and then, in its floats, their outputs
  HostOperand hidden;
  HostOperand shared_hidden;
  HostRows sums;  // the shared expert's output, and then y
  std::vector<RowChoice> choices;
  std::vector<int> starts;  // of each expert's places
  std::vector<ExpertRows> runs;
};

ExpertsScratch& scratch_for(Context& context, const ExpertsShape& shape, int width) {
  auto& all = context.shared<std::map<std::pair<ExpertsShape, int>, ExpertsScratch>>();
  return all.try_emplace({shape, width}, context, shape, width, context.capacity.rows)
      .first->second;
}

Tensor router_of(const ExpertsSpec& spec) {
  return {{DType::kF32, spec.shape.count, spec.width()}, std::as_bytes(std::span(spec.router))};
}

// A row with a logit that is not finite takes the first experts, with weights of NaN.
void choose(std::span<const float> logits, int used, RowChoice& choice) {
  std::array<int, ExpertsShape::kMaxCount> storage;
  const auto order = std::span(storage).first(logits.size());
  std::iota(order.begin(), order.end(), 0);
  const bool finite = std::ranges::all_of(logits, [](float each) { return std::isfinite(each); });
  if (finite) {
    std::ranges::partial_sort(order, order.begin() + used, [&](int a, int b) {
      return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
    });
  }
  float total = finite ? 0 : NAN;
  for (int k = 0; k < used; ++k) {
    choice.experts[k] = order[k];
    choice.weights[k] = std::exp(logits[order[k]] - logits[order[0]]);
    total += choice.weights[k];
  }
  for (int k = 0; k < used; ++k) choice.weights[k] /= total;
}

class HostExperts final : public HostOp<Experts> {
 public:
  HostExperts(Context& context, const ExpertsSpec& spec)
      : HostOp(context),
        shape_(spec.shape),
        width_(spec.width()),
        router_(router_of(spec), context.arena, context.pool),
        shared_gate_(spec.shared_gate),
        routed_(context, spec.routed, shape_.count),
        shared_(context, spec.shared, 1),
        norm_(padded(spec.norm)),
        scratch_(scratch_for(context, shape_, width_)) {}

  void run(const Step& step, const Operand& x, Rows& out) override {
    run_experts(host(x), step.rows());
    pool().for_each(step.rows(),
                    [&](int row, int) { std::copy_n(mix(row), width_, host(out).row(row)); });
  }

  void add(const Step& step, const Operand& x, Rows& residual, Operand& normed) override {
    run_experts(host(x), step.rows());
    HostRows& stream = host(residual);
    pool().for_each(step.rows(), [&](int row, int) {
      kernels().add(mix(row), stream.row(row), width_, stream.row(row));
      kernels().normalize(stream, row, norm_, host(normed));
    });
  }

 private:
  void run_experts(const HostOperand& x, int rows) {
    choose_experts(x, rows);
    group_rows(x, rows);
    for_each_task(std::max(routed_.hidden_strips, shared_.hidden_strips), &HostExperts::gate);
    for_each_task(divide_up(width_, kStrip), &HostExperts::down);
  }

  void choose_experts(const HostOperand& x, int rows) {
    for_each_strip(pool(), router_.strips(), rows, [&](int strip, RowRange band) {
      multiply(router_, 0, strip, x, band, scratch_.logits);
    });
    pool().for_each(rows, [&](int row, int) {
      RowChoice& choice = scratch_.choices[row];
      choose(std::span(scratch_.logits.row(row), shape_.count), shape_.used, choice);
      const float logit = std::transform_reduce(shared_gate_.begin(), shared_gate_.end(),
                                                x.floats().row(row), 0.0F);
      choice.shared_weight = 1 / (1 + std::exp(-logit));
    });
  }

  // A counting sort of the rows' choices. The shared expert reads x where it lies, a band a task.
  void group_rows(const HostOperand& x, int rows) {
    ExpertsScratch& s = scratch_;
    const auto choices = std::span(s.choices).first(rows);
    s.runs.clear();
    for (int first = 0; first < rows; first += kBand) {
      s.runs.push_back(
          {&shared_, 0, first, std::min(first + kBand, rows), &x, &s.shared_hidden, &s.sums});
    }
    std::ranges::fill(s.starts, 0);
    for (RowChoice& choice : choices) {
      for (int k = 0; k < shape_.used; ++k) choice.places[k] = s.starts[choice.experts[k]]++;
    }
    for (int expert = 0, first = 0; expert < shape_.count; ++expert) {
      const int end = first + std::exchange(s.starts[expert], first);
      if (end == first) continue;
      s.runs.push_back({&routed_, expert, first, end, &s.placed, &s.hidden, &s.placed.floats()});
      first = end;
    }
    pool().for_each(rows, [&](int row, int) {
      RowChoice& choice = choices[row];
      for (int k = 0; k < shape_.used; ++k) {
        choice.places[k] += s.starts[choice.experts[k]];
        s.placed.copy_row(choice.places[k], x, row);
      }
    });
  }

  // Calls work(run, strip).
  void for_each_task(int strips, void (HostExperts::*work)(const ExpertRows&, int) const) {
    pool().for_each(std::ssize(scratch_.runs) * strips, [&](int index, int) {
      (this->*work)(scratch_.runs[index / strips], index % strips);
    });
  }

  void gate(const ExpertRows& run, int strip) const {
    const ExpertMatrices& matrices = *run.matrices;
    if (strip >= matrices.hidden_strips) return;
    const int first_strip = run.expert * matrices.hidden_strips;
    run.for_each_band([&](RowRange rows) {
      StripSums gate;
      StripSums up;
      kernels().multiply(matrices.gate, first_strip + strip, *run.in, rows, gate);
      kernels().multiply(matrices.up, first_strip + strip, *run.in, rows, up);
      kernels().gate(gate, up, strip, rows, *run.hidden);
    });
  }

  void down(const ExpertRows& run, int strip) const {
    const int first_strip = run.expert * divide_up(width_, kStrip);
    run.for_each_band([&](RowRange rows) {
      multiply(run.matrices->down, first_strip, strip, *run.hidden, rows, *run.out);
    });
  }

  // Sets a group of `out`'s columns, by the matrix that begins at `first_strip` of `weights`.
  void multiply(const Matrix& weights, int first_strip, int strip, const HostOperand& x,
                RowRange rows, HostRows& out) const {
    StripSums sums;
    kernels().multiply(weights, first_strip + strip, x, rows, sums);
    for (int i = 0; i < rows.count; ++i) {
      std::ranges::copy(sums.rows[i], out.row(rows.first + i) + strip * kStrip);
    }
  }

  // The row's y.
  const float* mix(int row) const {
    const RowChoice& choice = scratch_.choices[row];
    const std::span y(scratch_.sums.row(row), width_);
    for (float& value : y) value *= choice.shared_weight;
    for (int k = 0; k < shape_.used; ++k) {
      const float* term = scratch_.placed.floats().row(choice.places[k]);
      const float weight = choice.weights[k];
      for (size_t i = 0; i < y.size(); ++i) y[i] += weight * term[i];
    }
    return y.data();
  }

  ExpertsShape shape_;
  int width_;
  Matrix router_;
  std::vector<float> shared_gate_;
  ExpertMatrices routed_;
  ExpertMatrices shared_;
  Norm norm_;
  ExpertsScratch& scratch_;
};

}  // namespace

std::unique_ptr<Experts> make_experts(Context& context, const ExpertsSpec& spec) {
  check_experts(spec);
  return std::make_unique<HostExperts>(context, spec);
}

}  // namespace lockstep::cpu
