#include "engine/evaluation/statistics.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "base/numbers.h"
#include "ops/sampler.h"

namespace lockstep {
namespace {

constexpr int kResamples = 1000;

double average(std::span<const double> values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

double standard_deviation(std::span<const double> values) {
  const double mean = average(values);
  double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  return std::sqrt(squares / static_cast<double>(values.size() - 1));
}

}  // namespace

Estimate mean_of(std::span<const double> values, size_t window) {
  std::vector<double> means(values.size() / window);
  for (size_t i = 0; i < means.size(); ++i) means[i] = average(values.subspan(i * window, window));
  if (means.size() == 1) return {means[0]};
  return {average(means), standard_deviation(means) / std::sqrt(means.size())};
}

Estimate percentile_of(std::span<const double> values, size_t window, int percent) {
  std::vector<size_t> descending(values.size());
  std::iota(descending.begin(), descending.end(), 0);
  std::ranges::sort(descending, std::greater{}, [&](size_t i) { return values[i]; });
  const size_t above = values.size() - divide_up<size_t>(values.size() * percent, 100);

  std::vector<size_t> copies(values.size() / window, 1);  // of each window
  const auto percentile = [&] {
    auto next = descending.begin();
    for (size_t passed = 0; passed <= above; ++next) passed += copies[*next / window];
    return values[*std::prev(next)];
  };
  const double value = percentile();
  if (copies.size() == 1) return {value};

  std::vector<double> resampled(kResamples);
  uint64_t draws = 0;
  for (double& each : resampled) {
    std::ranges::fill(copies, 0);
    for (size_t i = 0; i < copies.size(); ++i) ++copies[scramble(++draws) % copies.size()];
    each = percentile();
  }
  return {value, standard_deviation(resampled)};
}

Estimate exponential(const Estimate& logarithm) {
  Estimate result{std::exp(logarithm.value)};
  if (logarithm.error) result.error = result.value * *logarithm.error;
  return result;
}

}  // namespace lockstep
