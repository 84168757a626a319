// The mixture of experts as ops/experts.h defines it, in naive FP64.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "formats/codec.h"
#include "ops/experts.h"

namespace lockstep::testing {

class NaiveExperts {
 public:
  explicit NaiveExperts(const ExpertsSpec& spec) : spec_(spec) {}

  std::vector<double> operator()(std::span<const float> row) const {
    const std::vector<double> x(row.begin(), row.end());
    const std::vector<double> logits = times(spec_.router, x);
    std::vector<int> chosen(logits.size());
    std::iota(chosen.begin(), chosen.end(), 0);
    std::ranges::sort(chosen, {}, [&](int expert) { return std::pair(-logits[expert], expert); });
    chosen.resize(spec_.shape.used);
    double total = 0;
    for (const int expert : chosen) total += std::exp(logits[expert]);

    std::vector<double> y(x.size());
    for (const int expert : chosen) {
      add_expert(spec_.routed, expert, std::exp(logits[expert]) / total, x, y);
    }
    add_expert(spec_.shared, 0, sigmoid(times(spec_.shared_gate, x)[0]), x, y);
    return y;
  }

 private:
  static double sigmoid(double value) { return 1 / (1 + std::exp(-value)); }

  static std::vector<double> times(std::span<const float> matrix, std::span<const double> x) {
    std::vector<double> out(matrix.size() / x.size());
    for (size_t i = 0; i < out.size(); ++i) {
      out[i] = std::inner_product(x.begin(), x.end(), &matrix[i * x.size()], 0.0);
    }
    return out;
  }

  static std::vector<float> slice(const Tensor& matrix, int expert, size_t rows) {
    std::vector<float> values(rows * matrix.columns);
    const size_t bytes = rows * matrix.row_bytes();
    decode(matrix.type, matrix.bytes.subspan(expert * bytes, bytes), values);
    return values;
  }

  static void add_expert(const ExpertWeights& weights, int expert, double weight,
                         std::span<const double> x, std::span<double> y) {
    const size_t size = weights.down.columns;
    const std::vector<double> gate = times(slice(weights.gate, expert, size), x);
    std::vector<double> hidden = times(slice(weights.up, expert, size), x);
    for (size_t i = 0; i < size; ++i) hidden[i] *= gate[i] * sigmoid(gate[i]);
    const std::vector<double> out = times(slice(weights.down, expert, y.size()), hidden);
    for (size_t i = 0; i < y.size(); ++i) y[i] += weight * out[i];
  }

  const ExpertsSpec& spec_;
};

}  // namespace lockstep::testing
