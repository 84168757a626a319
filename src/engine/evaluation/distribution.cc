#include "engine/evaluation/distribution.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace lockstep {
namespace {

constexpr double kSteps = 2048;  // in a nat
constexpr Gap kWidest = std::numeric_limits<Gap>::max();

// exp(-gap), by gap.
struct Weights : std::array<double, kWidest + 1> {
  Weights() {
    for (size_t gap = 0; gap < size(); ++gap) (*this)[gap] = std::exp(gap / -kSteps);
  }
};

const Weights& weights() {
  static const Weights table;
  return table;
}

}  // namespace

Prediction predict(std::span<const float> logits, Token followed, std::span<Gap> gaps) {
  const Weights& weight = weights();
  const auto likeliest = std::ranges::max_element(logits);
  const double largest = *likeliest;
  double mass = 0;
  for (size_t i = 0; i < logits.size(); ++i) {
    const double steps = (largest - logits[i]) * kSteps;
    if (std::isnan(steps)) return {.loss = steps};
    gaps[i] = static_cast<Gap>(std::min<double>(steps + 0.5, kWidest));
    mass += weight[gaps[i]];
  }
  return {.likeliest = static_cast<Token>(likeliest - logits.begin()),
          .loss = largest - logits[followed] + std::log(mass),
          .log_mass = std::log(mass)};
}

double kl_divergence(const Distribution& p, const Distribution& q) {
  const Weights& weight = weights();
  double sum = 0;
  for (size_t i = 0; i < p.gaps.size(); ++i) sum += weight[p.gaps[i]] * (q.gaps[i] - p.gaps[i]);
  return std::max(0.0, sum / kSteps / std::exp(p.log_mass) + (q.log_mass - p.log_mass));
}

}  // namespace lockstep
