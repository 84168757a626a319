#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "ops/gated_delta.h"

namespace lockstep::testing {

// One sequence by the definition, in FP64.
class GatedDeltaReference {
 public:
  explicit GatedDeltaReference(const GatedDeltaSpec& spec)
      : spec_(&spec), state_(spec.shape.output_width() * kSize) {
    taps_.fill(std::vector<float>(spec.shape.conv_channels()));
  }

  std::vector<double> next(std::span<const float> row) {
    const GatedDeltaShape& shape = spec_->shape;
    const std::vector<double> mixed = convolve(row);
    const float* z = &row[shape.conv_channels()];
    const float* a = z + shape.output_width();
    const float* b = a + shape.value_heads;
    std::vector<double> out(shape.output_width());
    for (int h = 0; h < shape.value_heads; ++h) {
      const int key_head =
          shape.grouped ? h * shape.key_heads / shape.value_heads : h % shape.key_heads;
      const double* q = &mixed[key_head * kSize];
      const double* k = q + shape.key_heads * kSize;
      const double* v = &mixed[(2 * shape.key_heads + h) * kSize];
      const double decay = std::exp(spec_->decay[h] * softplus(1.0 * a[h] + spec_->decay_bias[h]));
      double* o = &out[h * kSize];
      advance(&state_[h * kSize * kSize], q, k, v, decay, sigmoid(b[h]), o);
      const double root = std::sqrt(squares(o) / kSize + spec_->norm.epsilon);
      for (int j = 0; j < kSize; ++j) {
        const double gate = z[h * kSize + j];
        o[j] *= spec_->norm.gain[j] / root * (shape.sigmoid_gate ? 1 : gate) * sigmoid(gate);
      }
    }
    return out;
  }

 private:
  static constexpr int kSize = GatedDeltaShape::kHeadSize;
  static constexpr int kTaps = GatedDeltaShape::kConvTaps;

  static double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
  static double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }
  static double squares(const double* head) {
    return std::inner_product(head, head + kSize, head, 0.0);
  }

  static void advance(double* state, const double* q, const double* k, const double* v,
                      double decay, double beta, double* o) {
    double delta[kSize] = {};
    for (int i = 0; i < kSize; ++i) {
      for (int j = 0; j < kSize; ++j) delta[j] += k[i] * state[i * kSize + j];
    }
    for (int j = 0; j < kSize; ++j) delta[j] = beta * (v[j] - decay * delta[j]);
    for (int i = 0; i < kSize; ++i) {
      for (int j = 0; j < kSize; ++j) {
        const double value = decay * state[i * kSize + j] + k[i] * delta[j];
        state[i * kSize + j] = value;
        o[j] += q[i] * value;
      }
    }
  }

  std::vector<double> convolve(std::span<const float> row) {
    std::vector<double> mixed(spec_->shape.conv_channels());
    std::ranges::rotate(taps_, taps_.begin() + 1);
    std::ranges::copy(row.first(mixed.size()), taps_.back().begin());
    for (size_t c = 0; c < mixed.size(); ++c) {
      for (int j = 0; j < kTaps; ++j) mixed[c] += 1.0 * spec_->conv[c * kTaps + j] * taps_[j][c];
      mixed[c] *= sigmoid(mixed[c]);
    }
    for (int h = 0; h < 2 * spec_->shape.key_heads; ++h) {
      const double root =
          std::sqrt((squares(&mixed[h * kSize]) + 1e-6) * (h < spec_->shape.key_heads ? kSize : 1));
      for (int i = 0; i < kSize; ++i) mixed[h * kSize + i] /= root;
    }
    return mixed;
  }

  const GatedDeltaSpec* spec_;
  std::vector<double> state_;  // [head][key][value]
  std::array<std::vector<float>, kTaps> taps_;
};

}  // namespace lockstep::testing
