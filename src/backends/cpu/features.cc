#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/ops.h"

namespace lockstep::cpu {
namespace {

class HostTap final : public HostOp<Tap> {
 public:
  using HostOp::HostOp;

  void run(const Step& step, const Rows& residual, int place, Operand& features) override {
    const int width = host(residual).width();
    pool().for_each(step.rows(), [&](int row, int) {
      std::copy_n(host(residual).row(row), width, host(features).floats().row(row) + place * width);
      kernels().quantize(host(features), row, place * width / kGroup, width / kGroup);
    });
  }
};

class HostGather final : public HostOp<Gather> {
 public:
  HostGather(Context& context, const Norm& norm) : HostOp(context), norm_(norm) {}

  void run(const Step& step, const Operand* lead, const Operand& x, Operand& out,
           Rows& residual) override {
    const HostRows& sources = host(x).floats();
    pool().for_each(step.rows(), [&](int row, int) {
      float* to = host(out).floats().row(row);
      if (lead != nullptr) {
        to = std::copy_n(host(*lead).floats().row(row), host(*lead).floats().width(), to);
      }
      std::copy_n(sources.row(step.sources[row]), sources.width(), to);
      if (!norm_.gain.empty()) normalize(to, sources.width());
      kernels().quantize(host(out), row, 0, host(out).groups());
      std::fill_n(host(residual).row(row), host(residual).width(), 0.0F);
    });
  }

 private:
  // The values may start anywhere in a group, so the vector kernel does not apply.
  void normalize(float* values, int width) const {
    const float squares = std::inner_product(values, values + width, values, 0.0F);
    const float factor = 1 / std::sqrt(squares / static_cast<float>(width) + norm_.epsilon);
    for (int i = 0; i < width; ++i) values[i] *= factor * norm_.gain[i];
  }

  Norm norm_;
};

}  // namespace

std::unique_ptr<Tap> make_tap(Context& context) { return std::make_unique<HostTap>(context); }

std::unique_ptr<Gather> make_gather(Context& context, const Norm& norm) {
  return std::make_unique<HostGather>(context, norm);
}

}  // namespace lockstep::cpu
