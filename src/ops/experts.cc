#include "ops/experts.h"

#include <algorithm>
#include <string_view>

#include "base/error.h"

namespace lockstep {
namespace {

void check_matrix(std::string_view name, const TensorInfo& matrix, int64_t rows, int columns) {
  if (matrix.rows != rows || matrix.columns != columns) {
    fail("the experts' {} is {} x {}, and should be {} x {}", name, matrix.rows, matrix.columns,
         rows, columns);
  }
  if (const TypeTraits& type = traits(matrix.type); type.rotated) {
    fail("the experts' {} cannot have the rotated type {}", name, type.name);
  }
}

void check_weights(const ExpertWeights& weights, int64_t experts, int hidden, int width) {
  check_matrix("gate", weights.gate, experts * hidden, width);
  check_matrix("up", weights.up, experts * hidden, width);
  check_matrix("down", weights.down, experts * width, hidden);
}

}  // namespace

void check_experts(const ExpertsSpec& spec) {
  const auto [count, used, hidden, shared_hidden] = spec.shape;
  if (count > ExpertsShape::kMaxCount || used < 1 ||
      used > std::min(count, ExpertsShape::kMaxUsed)) {
    fail("a row cannot use {} of {} experts: the limits are {} of {}", used, count,
         ExpertsShape::kMaxUsed, ExpertsShape::kMaxCount);
  }
  if (std::min({hidden, shared_hidden, spec.width()}) < 1) fail("an expert cannot be empty");
  if (spec.router.size() != size_t(count) * spec.width()) {
    fail("the experts' router has {} values, and should have {} x {}", spec.router.size(), count,
         spec.width());
  }
  check_weights(spec.routed, count, hidden, spec.width());
  check_weights(spec.shared, 1, shared_hidden, spec.width());
}

}  // namespace lockstep
