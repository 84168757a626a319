// From an operand to a plan: the logits, each row's choices, and their places.
#pragma once

#include <memory>

#include "backends/cuda/activations.cuh"
#include "backends/cuda/experts/plan.cuh"
#include "backends/cuda/projection/matrix.h"
#include "ops/experts.h"

namespace lockstep::cuda {

struct ExpertChoice {
  int expert;
  float weight;
};

// Scratch, which the layers share.
struct RouterMemory {
  RouterMemory(const ExpertsShape& shape, size_t rows)
      : pitch(2 * (shape.count + 1)),
        logits(rows * pitch),
        choices(rows * (shape.used + 1)),
        scales(rows) {}

  int pitch;
  DeviceArray<float> logits;
  DeviceArray<ExpertChoice> choices;  // for each term
  DeviceArray<float> scales;          // for each row
};

class ExpertRouter {
 public:
  ExpertRouter(Context& context, const ExpertsSpec& spec, const RouterMemory& memory);

  // Fills the plan's inputs, places and runs.
  void route(const OperandView& x, const ExpertsPlan& plan) const;

 private:
  Context& context_;
  const RouterMemory& memory_;
  std::unique_ptr<Matrix> matrix_;
  bool has_remainders_;
};

}  // namespace lockstep::cuda
