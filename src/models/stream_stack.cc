#include "models/stream_stack.h"

#include <optional>

#include "models/weights.h"

namespace lockstep {
namespace {

struct StreamLayer {
  Mixing mixer;
  std::unique_ptr<Projection> mixer_out;
  std::unique_ptr<HyperConnection> to_experts;
  std::unique_ptr<Experts> experts;
};

struct NgramEmbedding {
  void add(const Step& step, Rows& streams) const {
    lookup->run(step, *found);
    projection->run(step, *found, *keys_and_value);
    injection->run(step, *keys_and_value, streams);
  }

  size_t layer = 0;
  std::unique_ptr<NgramLookup> lookup;
  std::unique_ptr<Operand> found;
  std::unique_ptr<Projection> projection;
  std::unique_ptr<Rows> keys_and_value;
  std::unique_ptr<NgramInjection> injection;
};

// The buffers' `residual` carries each sublayer's output, and `normed` its input.
class StreamStack final : public Stack {
 public:
  StreamStack(Backend& backend, const Capacity& capacity, const WeightLoader& loader,
              const Layout& layout, KvFormat kv, LayerBuffers& buffers)
      : buffers_(buffers), shape_(loader.config().streams) {
    const ModelConfig& config = loader.config();
    values_ = backend.make_rows(capacity.rows, shape_.values());
    gates_ = backend.make_rows(capacity.rows, shape_.count);
    for (size_t i = 0; i < layout.layers.size(); ++i) {
      const LayerLayout& names = layout.layers[i];
      before_.push_back(loader.connection(names.to_mixer));
      layers_.push_back({.mixer = loader.mixing(config.layers[i], names, kv),
                         .mixer_out = loader.projection({names.mixer_out}),
                         .to_experts = loader.connection(names.to_feed_forward),
                         .experts = loader.experts(names)});
    }
    before_.push_back(loader.connection(layout.to_head));
    if (const auto& ngrams = config.ngrams) {
      ngrams_ = {.layer = static_cast<size_t>(ngrams->layer),
                 .lookup = loader.ngram_lookup(*ngrams),
                 .found = backend.make_operand(ngrams->lookup.shape.width()),
                 .projection = loader.projection({layout.ngrams.key, layout.ngrams.value}),
                 .keys_and_value = backend.make_rows(capacity.rows, shape_.values() + shape_.width),
                 .injection = loader.ngram_injection(*ngrams, layout.ngrams)};
    }
  }

  void run(const Step& step, size_t i) override {
    const StreamLayer& layer = layers_[i];
    const Streams streams{*values_, *gates_};
    Rows& branch = *buffers_.residual;
    Operand& x = *buffers_.normed;

    if (i == 0) before_[0]->start(step, branch, streams, x);
    if (const NgramEmbedding* ngrams = ngrams_before(i)) {
      ngrams->add(step, streams.values);
      before_[i]->read(step, streams, x);
    }
    layer.mixer_out->run(step, layer.mixer.run(step, buffers_), branch);
    layer.to_experts->run(step, branch, streams, x);
    layer.experts->run(step, x, branch);
    if (ngrams_before(i + 1) != nullptr) {
      before_[i + 1]->write(step, branch, streams);
    } else {
      before_[i + 1]->run(step, branch, streams, x);
    }
  }

  const Rows& residual(const Step& step) override {
    before_[0]->average(step, *values_, *buffers_.residual);
    return *buffers_.residual;
  }

  // Nothing reads its result.
  Norm first_norm() const override { return {std::vector(shape_.width, 1.0F), 1}; }
  const Mixing& mixer(size_t layer) const override { return layers_[layer].mixer; }

  void list_regions(int slot, std::vector<Region>& regions) const override {
    if (!ngrams_) return;
    ngrams_->lookup->list_regions(slot, regions);
    ngrams_->injection->list_regions(slot, regions);
  }

  void add_routes(size_t i, std::vector<OpRoute>& routes) const override {
    const std::string connection = "hyper-connection";
    if (i == 0) add_route(routes, connection, *before_[0]);
    if (const NgramEmbedding* ngrams = ngrams_before(i)) {
      add_route(routes, "n-gram lookup", *ngrams->lookup);
      add_route(routes, "n-gram projection", *ngrams->projection);
      add_route(routes, "n-gram injection", *ngrams->injection);
    }
    layers_[i].mixer.add_routes(routes, *layers_[i].mixer_out);
    add_route(routes, connection, *layers_[i].to_experts);
    add_route(routes, "experts", *layers_[i].experts);
    add_route(routes, connection, *before_[i + 1]);
  }

 private:
  const NgramEmbedding* ngrams_before(size_t layer) const {
    return ngrams_ && ngrams_->layer == layer ? &*ngrams_ : nullptr;
  }

  LayerBuffers& buffers_;
  StreamShape shape_;
  std::unique_ptr<Rows> values_;
  std::unique_ptr<Rows> gates_;
  std::vector<StreamLayer> layers_;
  std::vector<std::unique_ptr<HyperConnection>> before_;  // each layer, and the head
  std::optional<NgramEmbedding> ngrams_;
};

}  // namespace

size_t stream_values_per_row(const ModelConfig& config) {
  const StreamShape& shape = config.streams;
  const size_t ngrams =
      config.ngrams ? config.ngrams->lookup.shape.width() + shape.values() + shape.width : 0;
  return shape.values() + shape.count + shape.values_per_row() + ngrams;
}

std::unique_ptr<Stack> load_stream_stack(Backend& backend, const Capacity& capacity,
                                         const WeightLoader& loader, const Layout& layout,
                                         KvFormat kv, LayerBuffers& buffers) {
  return std::make_unique<StreamStack>(backend, capacity, loader, layout, kv, buffers);
}

}  // namespace lockstep
