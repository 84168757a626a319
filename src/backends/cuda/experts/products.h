// The experts' weights, in the layout of the route that multiplies by them.
#pragma once

#include <array>
#include <memory>
#include <string_view>

#include "backends/cuda/context.h"
#include "ops/experts.h"

namespace lockstep::cuda {

struct ExpertsPlan;

class ExpertProducts {
 public:
  static constexpr int kShortRun = 8;

  virtual ~ExpertProducts() = default;

  virtual std::string_view route() const = 0;
  // The length of runs for a step of so many rows; at least kShortRun. It changes no bits.
  virtual int run_places(int rows) const = 0;
  // For the routed experts and the shared one: whether each 256 values of a term hold the even
  // columns and then the odd ones.
  virtual std::array<bool, 2> splits_terms() const = 0;

  // From the plan's inputs to its terms.
  virtual void multiply(const ExpertsPlan& plan) const = 0;
};

// Gate, up and down of the routed experts, and then of the shared one.
inline std::array<const Tensor*, 6> matrices_of(const ExpertsSpec& spec) {
  return {&spec.routed.gate, &spec.routed.up, &spec.routed.down,
          &spec.shared.gate, &spec.shared.up, &spec.shared.down};
}

std::unique_ptr<ExpertProducts> make_portable_products(Context& context, const ExpertsSpec& spec);
std::unique_ptr<ExpertProducts> make_grouped_products(Context& context, const ExpertsSpec& spec);

}  // namespace lockstep::cuda
