#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

namespace lockstep {

// The mean square of each column, over all the rows that were added. Sums are FP64, row after row.
class MeanSquares {
 public:
  // Row-major values of at least one row, as wide as those before.
  void add(std::span<const float> values, int rows) {
    const size_t width = values.size() / rows;
    sums_.resize(width);
    for (int row = 0; row < rows; ++row) {
      const std::span<const float> x = values.subspan(row * width, width);
      for (size_t i = 0; i < width; ++i) sums_[i] += double{x[i]} * x[i];
    }
    rows_ += rows;
  }

  std::vector<float> result() const {
    std::vector<float> means(sums_.size());
    std::ranges::transform(sums_, means.begin(),
                           [&](double sum) { return static_cast<float>(sum / rows_); });
    return means;
  }

 private:
  std::vector<double> sums_;
  int rows_ = 0;
};

}  // namespace lockstep
