#include "models/stack.h"

#include "models/weights.h"

namespace lockstep {
namespace {

class ResidualStack final : public Stack {
 public:
  ResidualStack(const WeightLoader& loader, const Layout& layout, KvFormat kv,
                LayerBuffers& buffers)
      : buffers_(buffers), first_norm_(loader.norm(layout.layers[0].mixer_norm)) {
    for (size_t i = 0; i < layout.layers.size(); ++i) {
      layers_.push_back(
          loader.layer(loader.config().layers[i], layout.layers[i], layout.norm_after(i), kv));
    }
  }

  Norm first_norm() const override { return first_norm_; }
  void run(const Step& step, size_t layer) override { layers_[layer].run(step, buffers_); }
  const Rows& residual(const Step& /*step*/) override { return *buffers_.residual; }
  const Mixing& mixer(size_t layer) const override { return layers_[layer].mixer; }
  void add_routes(size_t layer, std::vector<OpRoute>& routes) const override {
    layers_[layer].add_routes(routes);
  }

 private:
  LayerBuffers& buffers_;
  Norm first_norm_;
  std::vector<Layer> layers_;
};

}  // namespace

std::unique_ptr<Stack> load_residual_stack(const WeightLoader& loader, const Layout& layout,
                                           KvFormat kv, LayerBuffers& buffers) {
  return std::make_unique<ResidualStack>(loader, layout, kv, buffers);
}

}  // namespace lockstep
