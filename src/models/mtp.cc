#include "models/mtp.h"

#include <algorithm>

#include "base/error.h"
#include "models/weights.h"

namespace lockstep {
namespace {

constexpr int kLookahead = 3;

class MtpDrafter final : public Drafter {
 public:
  MtpDrafter(const MtpLayout& names, const WeightLoader& loader, KvFormat kv, Backend& backend,
             const Capacity& capacity, Model& target, const Sampler& sampler)
      : target_(target),
        buffers_(backend, capacity, names.config),
        token_(backend.make_operand(names.config.width)),
        pair_(backend.make_operand(2 * names.config.width)),
        embedding_(backend.make_embedding(
            names.table.empty() ? target.token_table() : loader.token_table(names.table),
            loader.norm(names.token_norm))),
        gather_(backend.make_gather(loader.norm(names.state_norm))),
        join_(loader.residual(names.join, names.layout.layers[0].mixer_norm)),
        layer_(loader.layer(Mixer::kAttention, names.layout.layers[0], names.final_norm, kv)),
        own_head_(names.head.empty() ? nullptr : backend.make_head(loader.token_table(names.head))),
        head_(own_head_ ? *own_head_ : target.head()),
        selector_(backend.make_selector(sampler, {})),
        steps_(backend.make_draft_steps(sampler, *selector_)) {}

  // The cache always holds the target's states, in place of those that drafting left there.
  void commit(const Step& step) override {
    const Step& rows = steps_->committed(step);
    start(rows, target_.final_states());
    layer_.mixer.in->run(rows, *buffers_.normed, *buffers_.attention.in);
    layer_.mixer.attention->store(rows, *buffers_.attention.in);
  }

  void draft(const Step& step) override {
    for (int level = 0; level < step.lookahead; ++level) {
      const Step& rows = steps_->single(step, level);
      start(rows, level == 0 ? target_.final_states() : *buffers_.normed);
      layer_.run(rows, buffers_);
      head_.run(rows, *buffers_.normed, target_.logits());
      selector_->choose_level(rows, level, target_.logits());
    }
  }

  std::span<const DraftLevel, kMaxDrafts> levels(int n) const override {
    return selector_->levels(n);
  }

  void save_page(int32_t page, std::span<std::byte> to) const override {
    cache_of(*layer_.mixer.attention).save_page(page, to);
  }
  void restore_page(int32_t page, std::span<const std::byte> from) override {
    cache_of(*layer_.mixer.attention).restore_page(page, from);
  }
  void list_regions(int /*slot*/, std::vector<Region>& /*regions*/) const override {}

  std::vector<OpRoute> routes() const override {
    std::vector<OpRoute> routes;
    add_route(routes, "embedding", *embedding_);
    add_route(routes, "gather", *gather_);
    add_route(routes, "features", *join_);
    layer_.add_routes(routes);
    add_route(routes, "head", head_);
    add_route(routes, "selector", *selector_);
    return routes;
  }

 private:
  // Makes the layer's input from each row's token and the state before it.
  void start(const Step& rows, const Operand& states) {
    embedding_->run(rows, *buffers_.residual, *token_);
    gather_->run(rows, token_.get(), states, *pair_, *buffers_.residual);
    join_->run(rows, *pair_, *buffers_.residual, *buffers_.normed);
  }

  Model& target_;
  LayerBuffers buffers_;
  std::unique_ptr<Operand> token_;
  std::unique_ptr<Operand> pair_;

  std::unique_ptr<Embedding> embedding_;
  std::unique_ptr<Gather> gather_;
  std::unique_ptr<ResidualProjection> join_;
  Layer layer_;
  std::unique_ptr<Head> own_head_;
  Head& head_;
  std::unique_ptr<Selector> selector_;
  std::unique_ptr<DraftSteps> steps_;
};

}  // namespace

MtpLayout::MtpLayout(const Checkpoint& checkpoint, ModelConfig target) : config(std::move(target)) {
  const size_t block = config.layers.size();
  config.layers = {Mixer::kAttention};
  config.gated_delta = {};

  const auto name = [&](const char* part) { return in_block(block, "nextn.") + part; };
  const auto optional_table = [&](const std::string& tensor) {
    if (!checkpoint.tensors().contains(tensor)) return std::string();
    return layout.add_matrix(tensor, config.vocabulary, config.width);
  };
  token_norm = layout.add_values(name("enorm.weight"), config.width);
  state_norm = layout.add_values(name("hnorm.weight"), config.width);
  join = layout.add_matrix(name("eh_proj.weight"), config.width, 2 * config.width);
  layout.add_layer(config, Mixer::kAttention, block);
  final_norm = layout.add_values(name("shared_head_norm.weight"), config.width);
  table = optional_table(name("embed_tokens.weight"));
  head = optional_table(name("shared_head_head.weight"));
}

MtpLayout mtp_layout(const Checkpoint& checkpoint) {
  ModelConfig target = read_config(checkpoint);
  if (target.streams.count > 0) {
    fail("the MTP head of a model with hyper-connections is not supported: try --draft lookup");
  }
  if (!has_mtp_head(checkpoint)) {
    fail("the model has no MTP head, or none in tensor types that Lockstep supports");
  }
  MtpLayout names(checkpoint, std::move(target));
  check_shapes(checkpoint, names.layout);
  return names;
}

bool has_mtp_head(const Checkpoint& target) {
  const MtpLayout names(target, read_config(target));
  if (names.config.streams.count > 0) return false;
  return std::ranges::all_of(names.layout.tensors, [&](const Layout::Entry& tensor) {
    return target.tensors().contains(tensor.name);
  });
}

DrafterInfo describe_mtp(const Checkpoint& checkpoint, const Device& device, KvFormat kv) {
  const MtpLayout names = mtp_layout(checkpoint);
  const AttentionShape attention = names.config.attention_with(kv);
  const size_t width = names.config.width;
  const Footprint footprint{
      .weights = weight_bytes(checkpoint, names.layout, device),
      .per_slot = attention.log_bytes(kMaxDrafts),
      .per_page = attention.page_bytes(),
      .per_row = kBytesPerActivation * (LayerBuffers::values_per_row(names.config) + 3 * width),
      .per_output = names.head.empty() ? 0 : kBytesPerActivation * width};
  return {.name = "MTP", .lookahead = kLookahead, .serial = true, .footprint = footprint};
}

std::unique_ptr<Drafter> load_mtp(const Checkpoint& checkpoint, KvFormat kv, Backend& backend,
                                  const Capacity& capacity, Model& target, const Sampler& sampler) {
  const MtpLayout names = mtp_layout(checkpoint);
  const WeightLoader loader(backend, checkpoint, names.config);
  return std::make_unique<MtpDrafter>(names, loader, kv, backend, capacity, target, sampler);
}

}  // namespace lockstep
