// Estimates from values that come in windows of equal size. The values of a window are correlated,
// so the windows are the samples.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

namespace lockstep {

struct Estimate {
  double value = 0;
  std::optional<double> error;  // the standard error, which one window cannot give
};

Estimate mean_of(std::span<const double> values, size_t window);

// By nearest rank. The error is the spread over sets of windows that are drawn with replacement,
// the same ones on every call.
Estimate percentile_of(std::span<const double> values, size_t window, int percent);

// The error is carried over to first order.
Estimate exponential(const Estimate& logarithm);

}  // namespace lockstep
