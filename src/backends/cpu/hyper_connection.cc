// A read is three loops: the norms, with any write; down and inject; and up, with the mix.
#include "ops/hyper_connection.h"

#include <cmath>
#include <optional>

#include "backends/cpu/ops.h"

namespace lockstep::cpu {
namespace {

HostOperand& scratch(Context& context, int width, int use) {
  struct Operands : std::map<std::pair<int, int>, HostOperand> {};
  return context.shared<Operands>()
      .try_emplace({width, use}, context.kernels, context.arena, context.capacity.rows, width)
      .first->second;
}

class HostHyperConnection final : public HostOp<HyperConnection> {
 public:
  HostHyperConnection(Context& context, const HyperConnectionSpec& spec)
      : HostOp(context),
        count_(spec.shape.count),
        width_(spec.shape.width),
        share_(1.0F / count_),
        down_(spec.down, context.arena, context.pool),
        up_(spec.up, context.arena, context.pool),
        normed_(scratch(context, spec.shape.values(), 0)),
        low_(scratch(context, spec.shape.rank, 1)) {
    if (spec.inject) inject_.emplace(*spec.inject, context.arena, context.pool);
    for (auto gain = spec.norm.gain.begin(); gain != spec.norm.gain.end(); gain += width_) {
      norms_.push_back({{gain, gain + width_}, spec.norm.epsilon});
    }
  }

  void start(const Step& step, const Rows& first, Streams streams, Operand& x) override {
    change_and_read(step, streams, x, [&](int row, int /*stream*/, float* values) {
      std::copy_n(host(first).row(row), width_, values);
    });
  }

  void run(const Step& step, const Rows& branch, Streams streams, Operand& x) override {
    change_and_read(step, streams, x, Write{*this, host(branch), host(streams.gates)});
  }

  void write(const Step& step, const Rows& branch, Streams streams) override {
    for_each_stream(step, streams, Write{*this, host(branch), host(streams.gates)});
  }

  void read(const Step& step, Streams streams, Operand& x) override {
    change_and_read(step, streams, x, [](int, int, float*) {});
  }

  void average(const Step& step, const Rows& values, Rows& mean) override {
    pool().for_each(step.rows(), [&](int row, int) {
      for (int c = 0; c < width_; ++c) {
        float sum = 0;
        for (int s = 0; s < count_; ++s) sum += host(values).row(row)[s * width_ + c];
        host(mean).row(row)[c] = sum * share_;
      }
    });
  }

 private:
  struct Write {
    const HostHyperConnection& op;
    const HostRows& branch;
    const HostRows& gates;

    void operator()(int row, int stream, float* values) const {
      const float weight = 2 / (1 + std::exp(-gates.row(row)[stream] * op.share_));
      const float* added = branch.row(row);
      for (int c = 0; c < op.width_; ++c) values[c] += weight * added[c];
    }
  };

  template <class Task>
  void for_each_stream(const Step& step, Streams streams, const Task& task) {
    pool().for_each(step.rows() * count_, [&](int index, int) {
      const int row = index / count_;
      const int stream = index % count_;
      task(row, stream, host(streams.values).row(row) + stream * width_);
    });
  }

  template <class Change>
  void change_and_read(const Step& step, Streams streams, Operand& x, const Change& change) {
    const int strips = width_ / kStrip;
    for_each_stream(step, streams, [&](int row, int stream, float* values) {
      change(row, stream, values);
      kernels().apply_norm(values, width_, norms_[stream],
                           normed_.floats().row(row) + stream * width_);
      kernels().quantize(normed_, row, stream * strips, strips);
    });
    for_each_strip(pool(), down_.strips() + (inject_ ? 1 : 0), step.rows(),
                   [&](int strip, RowRange rows) {
                     if (strip < down_.strips()) return lower(strip, rows);
                     find_gates(*inject_, rows, host(streams.gates));
                   });
    for_each_strip(pool(), strips, step.rows(),
                   [&](int strip, RowRange rows) { mix(strip, rows, host(x)); });
  }

  void lower(int strip, RowRange rows) {
    StripSums sums;
    kernels().multiply(down_, strip, normed_, rows, sums);
    for (int i = 0; i < rows.count; ++i) {
      for (float& sum : sums.rows[i]) sum *= share_;
      float* out = low_.floats().row(rows.first + i) + strip * kStrip;
      std::fill_n(out, kStrip, 0.0F);
      kernels().add_gated(sums.rows[i], sums.rows[i], kStrip, 1, out);
      kernels().quantize(low_, rows.first + i, strip, 1);
    }
  }

  void find_gates(const Matrix& inject, RowRange rows, HostRows& gates) const {
    static_assert(StreamShape::kMaxStreams <= kStrip);
    StripSums sums;
    kernels().multiply(inject, 0, normed_, rows, sums);
    for (int i = 0; i < rows.count; ++i)
      std::copy_n(sums.rows[i], count_, gates.row(rows.first + i));
  }

  void mix(int strip, RowRange rows, HostOperand& x) const {
    const int column = strip * kStrip;
    for (int stream = 0; stream < count_; ++stream) {
      const int first = stream * width_ + column;
      StripSums sums;
      kernels().multiply(up_, first / kStrip, low_, rows, sums);
      for (int i = 0; i < rows.count; ++i) {
        const int row = rows.first + i;
        float* out = x.floats().row(row) + column;
        if (stream == 0) std::fill_n(out, kStrip, 0.0F);
        kernels().add_gated(normed_.floats().row(row) + first, sums.rows[i], kStrip, share_, out);
      }
    }
    for (int i = 0; i < rows.count; ++i) kernels().quantize(x, rows.first + i, strip, 1);
  }

  int count_, width_;
  float share_;
  Matrix down_, up_;
  std::optional<Matrix> inject_;
  std::vector<Norm> norms_;  // for each stream
  HostOperand& normed_;
  HostOperand& low_;
};

}  // namespace

std::unique_ptr<HyperConnection> make_hyper_connection(Context& context,
                                                       const HyperConnectionSpec& spec) {
  return std::make_unique<HostHyperConnection>(context, spec);
}

}  // namespace lockstep::cpu
