// The layers of a model, and how they are joined.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "models/layer.h"

namespace lockstep {

struct Layout;
class WeightLoader;

// It works on a model's LayerBuffers: the embedding leaves a row's token in `residual` and
// `normed`, and the last layer leaves the head's input in `normed`.
class Stack {
 public:
  virtual ~Stack() = default;

  // What the embedding is to apply.
  virtual Norm first_norm() const = 0;

  virtual void run(const Step& step, size_t layer) = 0;
  // What a drafter reads after a layer: the residual, or the mean of the streams.
  virtual const Rows& residual(const Step& step) = 0;

  virtual const Mixing& mixer(size_t layer) const = 0;
  // What a slot keeps outside the mixers.
  virtual void list_regions(int /*slot*/, std::vector<Region>& /*regions*/) const {}
  virtual void add_routes(size_t layer, std::vector<OpRoute>& routes) const = 0;
};

// Each sublayer adds to one residual. The buffers must outlive the result.
std::unique_ptr<Stack> load_residual_stack(const WeightLoader& loader, const Layout& layout,
                                           KvFormat kv, LayerBuffers& buffers);

}  // namespace lockstep
