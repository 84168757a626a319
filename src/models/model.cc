#include "models/model.h"

#include "models/layout.h"
#include "models/stream_stack.h"
#include "models/weights.h"

namespace lockstep {

void Model::forward(const Step& step) {
  embedding_->run(step, *buffers_.residual, *buffers_.normed);
  for (size_t i = 0; i < config_.layers.size(); ++i) {
    stack_->run(step, i);
    if (const auto place = places_[i]) tap_->run(step, stack_->residual(step), *place, *features_);
  }
  head_->run(step, *buffers_.normed, *logits_);
}

Footprint Model::footprint(const Checkpoint& checkpoint, const Device& device, KvFormat kv,
                           int drafts) {
  const ModelConfig config = read_config(checkpoint);
  const AttentionShape attention = config.attention_with(kv);
  const GatedDeltaShape& gated_delta = config.gated_delta;
  const NgramShape ngrams = config.ngrams ? config.ngrams->lookup.shape : NgramShape{};
  const size_t state = config.count(Mixer::kGatedDelta) * gated_delta.slot_bytes() +
                       ngrams.slot_bytes(config.streams);
  const size_t logs = config.count(Mixer::kGatedDelta) * gated_delta.log_bytes(drafts) +
                      config.count(Mixer::kAttention) * attention.log_bytes(drafts) +
                      ngrams.log_bytes(config.streams, drafts);
  const size_t values = LayerBuffers::values_per_row(config) + stream_values_per_row(config);
  return {.weights = weight_bytes(checkpoint, layout_of(config), device),
          .per_slot = state + logs,
          .per_checkpoint = state,
          .per_page = config.count(Mixer::kAttention) * attention.page_bytes(),
          .per_row = kBytesPerActivation * values,
          .per_output = kBytesPerActivation * config.vocabulary};
}

Model::Model(Backend& backend, const Capacity& capacity, const Checkpoint& checkpoint, KvFormat kv)
    : config_(read_config(checkpoint)),
      buffers_(backend, capacity, config_),
      logits_(backend.make_rows(capacity.outputs, config_.vocabulary)),
      places_(config_.layers.size()) {
  const WeightLoader loader(backend, checkpoint, config_);
  const Layout layout = layout_of(config_);

  table_ = loader.token_table(Layout::kTable);
  head_ = backend.make_head(config_.tied ? table_ : loader.token_table(Layout::kHead));
  stack_ = config_.streams.count > 0
               ? load_stream_stack(backend, capacity, loader, layout, kv, buffers_)
               : load_residual_stack(loader, layout, kv, buffers_);
  embedding_ = backend.make_embedding(table_, stack_->first_norm());

  for (size_t i = 0; i < config_.layers.size(); ++i) {
    if (const auto& attention = stack_->mixer(i).attention)
      caches_.push_back(&cache_of(*attention));
  }
}

const Operand& Model::tap(Backend& backend, std::span<const int> layers) {
  const int count = static_cast<int>(layers.size());
  tap_ = backend.make_tap();
  features_ = backend.make_operand(count * config_.width);
  places_.assign(config_.layers.size(), std::nullopt);
  for (int place = 0; place < count; ++place) places_.at(layers[place]) = place;
  return *features_;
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

void Model::list_regions(int slot, std::vector<Region>& regions) const {
  for (size_t i = 0; i < config_.layers.size(); ++i) {
    if (const auto& state = stack_->mixer(i).gated_delta) state->list_regions(slot, regions);
  }
  stack_->list_regions(slot, regions);
}

std::vector<OpRoute> Model::routes() const {
  std::vector<OpRoute> routes;
  add_route(routes, "embedding", *embedding_);
  for (size_t i = 0; i < config_.layers.size(); ++i) {
    stack_->add_routes(i, routes);
    if (places_[i]) add_route(routes, "tap", *tap_);
  }
  add_route(routes, "head", *head_);
  return routes;
}

}  // namespace lockstep
