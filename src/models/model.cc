#include "models/model.h"

#include <algorithm>

#include "models/layout.h"
#include "models/weights.h"

namespace lockstep {

void Model::forward(const Step& step) {
  embedding_->run(step, *residual_, *normed_);
  for (const Layer& layer : layers_) {
    const MixerBuffers& mixer = layer.attention ? attention_ : gated_delta_;
    layer.mixer_in->run(step, *normed_, *mixer.in);
    if (layer.attention) {
      layer.attention->run(step, *mixer.in, *mixer.out);
    } else {
      layer.gated_delta->run(step, *mixer.in, *mixer.out);
    }
    layer.mixer_out->run(step, *mixer.out, *residual_, *normed_);
    layer.gate_and_up->run(step, *normed_, *hidden_);
    layer.down->run(step, *hidden_, *residual_, *normed_);
  }
  head_->run(step, *normed_, *logits_);
}

Footprint Model::footprint(const Checkpoint& checkpoint, const Device& device, KvFormat kv,
                           int drafts) {
  const ModelConfig config = read_config(checkpoint);
  const AttentionShape attention = config.attention_with(kv);
  const GatedDeltaShape& gated_delta = config.gated_delta;
  const int row_values = 2 * config.width + attention.input_width() + attention.output_width() +
                         gated_delta.input_width() + gated_delta.output_width() +
                         config.feed_forward_width;
  const size_t per_slot = config.count(Mixer::kGatedDelta) *
                              (gated_delta.slot_bytes() + gated_delta.log_bytes(drafts)) +
                          config.count(Mixer::kAttention) * attention.log_bytes(drafts);
  Footprint footprint{.per_slot = per_slot,
                      .per_page = config.count(Mixer::kAttention) * attention.page_bytes(),
                      .per_row = kBytesPerActivation * row_values,
                      .per_output = kBytesPerActivation * config.vocabulary};
  for (const Layout::Entry& tensor : layout_of(config).tensors) {
    footprint.weights += tensor.packed ? device.weight_bytes(checkpoint.tensors().at(tensor.name))
                                       : sizeof(float) * tensor.rows * tensor.columns;
  }
  return footprint;
}

Model::Model(Backend& backend, const Capacity& capacity, const Checkpoint& checkpoint, KvFormat kv)
    : config_(read_config(checkpoint)) {
  make_activations(backend, capacity);
  load(backend, checkpoint, kv);
}

void Model::make_activations(Backend& backend, const Capacity& capacity) {
  const auto buffers = [&](Mixer mixer, const auto& shape) -> MixerBuffers {
    if (config_.count(mixer) == 0) return {};
    return {backend.make_rows(capacity.rows, shape.input_width()),
            backend.make_operand(shape.output_width())};
  };
  residual_ = backend.make_rows(capacity.rows, config_.width);
  normed_ = backend.make_operand(config_.width);
  attention_ = buffers(Mixer::kAttention, config_.attention);
  gated_delta_ = buffers(Mixer::kGatedDelta, config_.gated_delta);
  hidden_ = backend.make_operand(config_.feed_forward_width);
  logits_ = backend.make_rows(capacity.outputs, config_.vocabulary);
}

void Model::load(Backend& backend, const Checkpoint& checkpoint, KvFormat kv) {
  const WeightLoader loader(backend, checkpoint, config_);
  const std::vector<LayerLayout> layouts = layout_of(config_).layers;

  const auto table = loader.token_table(Layout::kTable);
  embedding_ = backend.make_embedding(table, loader.norm(layouts[0].mixer_norm));
  head_ = backend.make_head(config_.tied ? table : loader.token_table(Layout::kHead));

  for (size_t i = 0; i < layouts.size(); ++i) {
    const LayerLayout& names = layouts[i];
    const bool attends = config_.layers[i] == Mixer::kAttention;
    const bool last = i + 1 == layouts.size();
    layers_.push_back({
        .mixer_in = loader.mixer_in(names),
        .attention = attends ? loader.attention(names, kv) : nullptr,
        .gated_delta = attends ? nullptr : loader.gated_delta(names),
        .mixer_out = loader.residual(names.mixer_out, names.feed_forward_norm),
        .gate_and_up = loader.gate_and_up(names),
        .down = loader.residual(names.down, last ? Layout::kFinalNorm : layouts[i + 1].mixer_norm),
    });
    if (attends) caches_.push_back(&cache_of(*layers_.back().attention));
  }
}

void Model::save_page(int32_t page, std::span<std::byte> to) const {
  for (size_t i = 0; i < caches_.size(); ++i) {
    const size_t share = to.size() / caches_.size();
    caches_[i]->save_page(page, to.subspan(i * share, share));
  }
}

void Model::restore_page(int32_t page, std::span<const std::byte> from) {
  for (size_t i = 0; i < caches_.size(); ++i) {
    const size_t share = from.size() / caches_.size();
    caches_[i]->restore_page(page, from.subspan(i * share, share));
  }
}

std::vector<OpRoute> Model::routes() const {
  std::vector<OpRoute> routes;
  const auto add = [&](const std::string& name, const Op& op) {
    auto found = std::ranges::find_if(
        routes, [&](const OpRoute& each) { return each.op == name && each.route == op.route(); });
    if (found == routes.end()) found = routes.insert(found, {name, std::string(op.route())});
    ++found->count;
  };
  add("embedding", *embedding_);
  for (const Layer& layer : layers_) {
    const std::string mixer = layer.attention ? "attention" : "gated delta";
    add(mixer + " input", *layer.mixer_in);
    add(mixer, layer.attention ? static_cast<const Op&>(*layer.attention) : *layer.gated_delta);
    add(mixer + " output", *layer.mixer_out);
    add("gate and up", *layer.gate_and_up);
    add("down", *layer.down);
  }
  add("head", *head_);
  return routes;
}

}  // namespace lockstep
