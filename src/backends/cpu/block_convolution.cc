#include <algorithm>

#include "backends/cpu/ops.h"

namespace lockstep::cpu {
namespace {

class HostBlockConvolution final : public HostOp<BlockConvolution> {
 public:
  HostBlockConvolution(Context& context, const BlockConvolutionSpec& spec)
      : HostOp(context), shape_(spec.shape), base_(spec.base), norm_(padded(spec.norm)) {}

  void before(const Step& step, const Operand& x, const Rows& coefficients, Operand& out) override {
    pool().for_each(step.rows(), [&](int row, int) {
      float* sums = host(out).floats().row(row);
      std::fill_n(sums, shape_.width, 0.0F);
      add_taps(step, row, 0, host(x).floats(), host(coefficients), sums);
      kernels().quantize(host(out), row, 0, host(out).groups());
    });
  }

  void after(const Step& step, const Rows& u, const Rows& coefficients, Rows& residual,
             Operand& normed) override {
    pool().for_each(step.rows(), [&](int row, int) {
      add_taps(step, row, 1, host(u), host(coefficients), host(residual).row(row));
      kernels().normalize(host(residual), row, norm_, host(normed));
    });
  }

 private:
  void add_taps(const Step& step, int row, int side, const HostRows& in,
                const HostRows& coefficients, float* sums) const {
    const int taps = std::min(shape_.taps, row - lane_of(step, row).first_row + 1);
    for (int tap = 0; tap < taps; ++tap) {
      const int kernel = side * shape_.taps + tap;
      const float* base = base_.data() + static_cast<size_t>(kernel) * shape_.width;
      const float* values = in.row(row - tap);
      for (int group = 0; group < shape_.groups(); ++group) {
        const float coefficient = coefficients.row(row)[kernel * shape_.groups() + group];
        for (int i = group * shape_.group_size; i < (group + 1) * shape_.group_size; ++i) {
          sums[i] += (base[i] + coefficient) * values[i];
        }
      }
    }
  }

  BlockConvolutionShape shape_;
  std::vector<float> base_;
  Norm norm_;
};

}  // namespace

std::unique_ptr<BlockConvolution> make_block_convolution(Context& context,
                                                         const BlockConvolutionSpec& spec) {
  return std::make_unique<HostBlockConvolution>(context, spec);
}

}  // namespace lockstep::cpu
