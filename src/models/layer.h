// One layer of a model or of its MTP head, and the activations that it works on.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "models/config.h"
#include "ops/backend.h"

namespace lockstep {

// The kernels that were chosen for one kind of op, and in how many places.
struct OpRoute {
  std::string op;  // such as "gate and up"
  std::string route;
  int count = 0;
};

void add_route(std::vector<OpRoute>& routes, const std::string& name, const Op& op);

// All the layers of a configuration share these.
struct LayerBuffers {
  // What a mixer reads and writes. Null without such a layer.
  struct ForMixer {
    std::unique_ptr<Rows> in;
    std::unique_ptr<Operand> out;
  };

  static size_t values_per_row(const ModelConfig& config);

  LayerBuffers(Backend& backend, const Capacity& capacity, const ModelConfig& config);

  const ForMixer& of(Mixer mixer) const {
    return mixer == Mixer::kAttention ? attention : gated_delta;
  }

  std::unique_ptr<Rows> residual;
  std::unique_ptr<Operand> normed;
  ForMixer attention;
  ForMixer gated_delta;
  std::unique_ptr<Operand> hidden;  // null with experts
};

// A mixer, with the projection that feeds it.
struct Mixing {
  // From `normed` to the heads' outputs.
  const Operand& run(const Step& step, LayerBuffers& buffers) const;
  // `out` is the projection that follows.
  void add_routes(std::vector<OpRoute>& routes, const Op& out) const;

  std::unique_ptr<Projection> in;
  std::unique_ptr<Attention> attention;  // one of these two
  std::unique_ptr<GatedDelta> gated_delta;
};

// A layer on a single residual.
struct Layer {
  // From `residual` and `normed` to the same two, with the norm of whatever comes next.
  void run(const Step& step, LayerBuffers& buffers) const;
  // The two halves of that. Each leaves the input of its last matrix in the buffers.
  void mix(const Step& step, LayerBuffers& buffers) const;
  void feed_forward(const Step& step, LayerBuffers& buffers) const;

  void add_routes(std::vector<OpRoute>& routes) const;

  Mixing mixer;
  std::unique_ptr<ResidualProjection> mixer_out;
  std::unique_ptr<GatedProjection> gate_and_up;
  std::unique_ptr<ResidualProjection> down;
  std::unique_ptr<Experts> experts;  // in place of those two
};

}  // namespace lockstep
