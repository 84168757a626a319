#include "models/dflash.h"

#include <algorithm>

#include "base/error.h"
#include "formats/codec.h"
#include "formats/contents.h"
#include "formats/encoder.h"
#include "models/dflash_config.h"
#include "models/weights.h"

namespace lockstep {
namespace {

// The matrices of k and v, layer after layer, which one projection applies to the context.
class ContextMatrices {
 public:
  ContextMatrices(const Checkpoint& checkpoint, const Layout& layout) : checkpoint_(checkpoint) {
    for (const LayerLayout& layer : layout.layers) {
      names_.insert(names_.end(), layer.mixer_in.begin() + 1, layer.mixer_in.end());
    }
    each_ = checkpoint.tensors().at(names_[0]);
    // A back end's fast kernels take only a few changes of type within a projection.
    const auto differs = [&](const auto& name) {
      return checkpoint.tensors().at(name).type != each_.type;
    };
    if (std::ranges::any_of(names_, differs)) each_.type = DType::kQ8_0;
  }

  size_t bytes(const Device& device) const { return names_.size() * device.weight_bytes(each_); }

  std::unique_ptr<Projection> load(Backend& backend) const {
    std::vector<Tensor> parts;
    parts.reserve(names_.size());
    for (const std::string& name : names_) parts.push_back(read(name));
    return backend.make_projection(parts, {});
  }

 private:
  Tensor read(const std::string& name) const {
    Tensor stored = checkpoint_.read(name);
    if (stored.type == each_.type) return stored;
    std::vector<std::byte> blocks(each_.size_bytes());
    if (!encode(each_.type, decode(stored), blocks)) {
      fail("the drafter's tensor {} holds NaN or huge values: the file is corrupt", name);
    }
    return make_tensor(each_, std::move(blocks));
  }

  const Checkpoint& checkpoint_;
  std::vector<std::string> names_;
  TensorInfo each_;
};

// What joins a sublayer to the residual stream: its last matrix, and in DFlash2 a convolution on
// each side.
struct Junction {
  std::unique_ptr<ResidualProjection> plain;  // this, or the three below
  std::unique_ptr<Projection> coefficients;
  std::unique_ptr<BlockConvolution> convolution;
  std::unique_ptr<Projection> out;

  void add_routes(std::vector<OpRoute>& routes, const std::string& name) const {
    add_route(routes, name, plain ? static_cast<const Op&>(*plain) : *out);
    if (plain) return;
    add_route(routes, "coefficients", *coefficients);
    add_route(routes, "convolution", *convolution);
  }
};

struct DflashLayer {
  std::unique_ptr<Projection> attention_in;
  Junction attention;
  std::unique_ptr<GatedProjection> gate_and_up;
  Junction feed_forward;
};

class DflashDrafter final : public Drafter {
 public:
  DflashDrafter(const DflashConfig& config, const Checkpoint& checkpoint, Backend& backend,
                const Capacity& capacity, Model& target, const Sampler& sampler)
      : target_(target),
        mask_(config.mask),
        features_(target.tap(backend, config.taps)),
        buffers_(backend, capacity, config.stack) {
    const WeightLoader loader(backend, checkpoint, config.stack);
    make_activations(config, backend, capacity);
    gather_ = backend.make_gather({});
    fuse_ = loader.residual(DflashConfig::kFeatures, DflashConfig::kFeatureNorm);
    context_in_ = ContextMatrices(checkpoint, config.layout).load(backend);
    embedding_ = backend.make_embedding(target.token_table(),
                                        loader.norm(config.layout.layers[0].mixer_norm));
    load_attention(config, loader, backend);
    load_layers(config, loader, backend);

    SelectorSpec selection{.scale = config.logit_scale, .cap = config.logit_cap};
    if (config.second_version()) {
      selector_in_ = loader.projection({DflashConfig::kSelectorHidden});
      selection.codebooks = Codebooks{};
      selection.codebooks->predecessors = checkpoint.read(DflashConfig::kPredecessors);
      selection.codebooks->successors = checkpoint.read(DflashConfig::kSuccessors);
    }
    selector_ = backend.make_selector(sampler, selection);
    steps_ = backend.make_draft_steps(sampler, *selector_);
  }

  void commit(const Step& step) override {
    const Step& rows = steps_->committed(step);
    gather_->run(rows, nullptr, features_, *gathered_, *buffers_.residual);
    fuse_->run(rows, *gathered_, *buffers_.residual, *buffers_.normed);
    context_in_->run(rows, *buffers_.normed, *context_);
    attention_->store(rows, *context_);
  }

  void draft(const Step& step) override {
    if (step.lookahead == 0) return;
    const Step& rows = steps_->block(step, mask_);
    const LayerBuffers::ForMixer& heads = buffers_.attention;
    embedding_->run(rows, *buffers_.residual, *buffers_.normed);
    for (int i = 0; i < std::ssize(layers_); ++i) {
      const DflashLayer& layer = layers_[i];
      layer.attention_in->run(rows, enter(rows, layer.attention), *heads.in);
      attention_->run(rows, i, *heads.in, *heads.out);
      leave(rows, layer.attention, *heads.out);
      layer.gate_and_up->run(rows, enter(rows, layer.feed_forward), *buffers_.hidden);
      leave(rows, layer.feed_forward, *buffers_.hidden);
    }
    if (selector_in_) selector_in_->run(rows, *buffers_.normed, *selector_hidden_);
    target_.head().run(rows, *buffers_.normed, target_.logits());
    selector_->choose_block(rows, target_.logits(), selector_hidden_.get());
  }

  std::span<const DraftLevel, kMaxDrafts> levels(int n) const override {
    return selector_->levels(n);
  }

  // Its context lies with the slots, so its pages have no bytes.
  void save_page(int32_t /*page*/, std::span<std::byte> /*to*/) const override {}
  void restore_page(int32_t /*page*/, std::span<const std::byte> /*from*/) override {}
  void list_regions(int slot, std::vector<Region>& regions) const override {
    attention_->list_regions(slot, regions);
  }

  std::vector<OpRoute> routes() const override {
    std::vector<OpRoute> routes;
    add_route(routes, "gather", *gather_);
    add_route(routes, "features", *fuse_);
    add_route(routes, "context", *context_in_);
    add_route(routes, "embedding", *embedding_);
    for (const DflashLayer& layer : layers_) {
      add_route(routes, "attention input", *layer.attention_in);
      add_route(routes, "attention", *attention_);
      layer.attention.add_routes(routes, "attention output");
      add_route(routes, "gate and up", *layer.gate_and_up);
      layer.feed_forward.add_routes(routes, "down");
    }
    if (selector_in_) add_route(routes, "selector input", *selector_in_);
    add_route(routes, "head", target_.head());
    add_route(routes, "selector", *selector_);
    return routes;
  }

 private:
  // Returns what the sublayer reads.
  const Operand& enter(const Step& rows, const Junction& junction) {
    if (junction.plain) return *buffers_.normed;
    junction.coefficients->run(rows, *buffers_.normed, *coefficients_);
    junction.convolution->before(rows, *buffers_.normed, *coefficients_, *convolved_);
    return *convolved_;
  }

  void leave(const Step& rows, const Junction& junction, const Operand& x) {
    if (junction.plain) {
      junction.plain->run(rows, x, *buffers_.residual, *buffers_.normed);
      return;
    }
    junction.out->run(rows, x, *update_);
    junction.convolution->after(rows, *update_, *coefficients_, *buffers_.residual,
                                *buffers_.normed);
  }

  void make_activations(const DflashConfig& config, Backend& backend, const Capacity& capacity) {
    gathered_ = backend.make_operand(config.feature_width());
    context_ = backend.make_rows(capacity.rows, config.context_width());
    if (!config.second_version()) return;
    coefficients_ = backend.make_rows(capacity.rows, config.convolution.coefficients());
    convolved_ = backend.make_operand(config.stack.width);
    update_ = backend.make_rows(capacity.rows, config.stack.width);
    selector_hidden_ = backend.make_rows(capacity.rows, config.rank);
  }

  void load_attention(const DflashConfig& config, const WeightLoader& loader, Backend& backend) {
    BlockAttentionSpec spec{.shape = config.attention(), .frequencies = loader.frequencies()};
    for (size_t i = 0; i < config.reaches.size(); ++i) {
      BlockAttentionSpec::Layer& layer = spec.layers.emplace_back();
      layer.query_norm = loader.norm(config.layout.layers[i].query_norm);
      layer.key_norm = loader.norm(config.layout.layers[i].key_norm);
      layer.window = config.reaches[i].window;
      layer.causal = config.reaches[i].causal;
    }
    attention_ = backend.make_block_attention(spec);
  }

  void load_layers(const DflashConfig& config, const WeightLoader& loader, Backend& backend) {
    const auto load = [&](Junction& junction, const DflashConfig::Convolution& convolution,
                          const std::string& matrix, const std::string& next_norm) {
      if (!config.second_version()) {
        junction.plain = loader.residual(matrix, next_norm);
        return;
      }
      junction.coefficients = loader.projection({convolution.coefficients});
      junction.convolution = backend.make_block_convolution(
          {config.convolution, loader.values(convolution.base), loader.norm(next_norm)});
      junction.out = loader.projection({matrix});
    };
    for (size_t i = 0; i < config.layout.layers.size(); ++i) {
      const LayerLayout& names = config.layout.layers[i];
      DflashLayer& layer = layers_.emplace_back();
      layer.attention_in = loader.projection(names.mixer_in);
      load(layer.attention, config.attention_convolutions[i], names.mixer_out,
           names.feed_forward_norm);
      layer.gate_and_up = loader.gate_and_up(names);
      load(layer.feed_forward, config.feed_forward_convolutions[i], names.down,
           config.layout.norm_after(i));
    }
  }

  Model& target_;
  Token mask_;

  const Operand& features_;  // of the target's step
  std::unique_ptr<Operand> gathered_;
  std::unique_ptr<Rows> context_;
  LayerBuffers buffers_;
  // In DFlash2 alone.
  std::unique_ptr<Rows> coefficients_;
  std::unique_ptr<Operand> convolved_;
  std::unique_ptr<Rows> update_;
  std::unique_ptr<Rows> selector_hidden_;

  std::unique_ptr<Gather> gather_;
  std::unique_ptr<ResidualProjection> fuse_;
  std::unique_ptr<Projection> context_in_;
  std::unique_ptr<Embedding> embedding_;
  std::unique_ptr<BlockAttention> attention_;
  std::vector<DflashLayer> layers_;
  std::unique_ptr<Projection> selector_in_;
  std::unique_ptr<Selector> selector_;
  std::unique_ptr<DraftSteps> steps_;
};

}  // namespace

DrafterInfo describe_dflash(const Checkpoint& checkpoint, const ModelConfig& target,
                            const Device& device) {
  const DflashConfig config = read_dflash_config(checkpoint, target);
  size_t row_values = LayerBuffers::values_per_row(config.stack) + 2 * config.feature_width() +
                      config.context_width();
  Footprint footprint{.weights = weight_bytes(checkpoint, config.layout, device) +
                                 ContextMatrices(checkpoint, config.layout).bytes(device)};
  for (const DflashConfig::Reach& reach : config.reaches) {
    footprint.per_slot += config.attention().slot_bytes(reach.window);
  }
  footprint.per_checkpoint = footprint.per_slot;
  if (config.second_version()) {
    row_values += config.convolution.coefficients() + 2 * config.stack.width + config.rank;
  }
  footprint.per_row = kBytesPerActivation * row_values;
  return {.name = config.second_version() ? "DFlash2" : "DFlash",
          .lookahead = std::min(config.block - 1, kMaxDrafts),
          .footprint = footprint};
}

std::unique_ptr<Drafter> load_dflash(const Checkpoint& checkpoint, Backend& backend,
                                     const Capacity& capacity, Model& target,
                                     const Sampler& sampler) {
  return std::make_unique<DflashDrafter>(read_dflash_config(checkpoint, target.config()),
                                         checkpoint, backend, capacity, target, sampler);
}

}  // namespace lockstep
