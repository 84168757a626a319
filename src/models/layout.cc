#include "models/layout.h"

#include <set>
#include <string_view>

#include <fmt/format.h>

#include "base/error.h"

namespace lockstep {
namespace {

// Adds the tensors of one block.
class Block {
 public:
  Block(size_t index, Layout& layout) : index_(index), layout_(layout) {}

  std::string matrix(const char* name, int rows, int columns) {
    return layout_.add_matrix(in_block(index_, name), rows, columns);
  }
  std::string values(const char* name, int columns, int rows = 1) {
    return layout_.add_values(in_block(index_, name), columns, rows);
  }

 private:
  size_t index_;
  Layout& layout_;
};

void add_attention(const ModelConfig& config, Block& block, LayerLayout& layer) {
  const AttentionShape& shape = config.attention;
  const int queries = shape.query_heads * shape.query_stride();
  const int keys = shape.kv_heads * shape.head_size;
  layer.mixer_in = {block.matrix("attn_q.weight", queries, config.width),
                    block.matrix("attn_k.weight", keys, config.width),
                    block.matrix("attn_v.weight", keys, config.width)};
  if (config.biased) {
    layer.biases = {block.values("attn_q.bias", queries), block.values("attn_k.bias", keys),
                    block.values("attn_v.bias", keys)};
  }
  if (config.head_norms) {
    layer.query_norm = block.values("attn_q_norm.weight", shape.head_size);
    layer.key_norm = block.values("attn_k_norm.weight", shape.head_size);
  }
  layer.mixer_out = block.matrix("attn_output.weight", config.width, shape.output_width());
}

void add_gated_delta(const ModelConfig& config, Block& block, LayerLayout& layer) {
  const GatedDeltaShape& shape = config.gated_delta;
  layer.mixer_in = {block.matrix("attn_qkv.weight", shape.conv_channels(), config.width),
                    block.matrix("attn_gate.weight", shape.output_width(), config.width),
                    block.matrix("ssm_alpha.weight", shape.value_heads, config.width),
                    block.matrix("ssm_beta.weight", shape.value_heads, config.width)};
  layer.conv = block.values("ssm_conv1d.weight", GatedDeltaShape::kConvTaps, shape.conv_channels());
  layer.decay = block.values("ssm_a", shape.value_heads);
  layer.decay_bias = block.values("ssm_dt.bias", shape.value_heads);
  layer.state_norm = block.values("ssm_norm.weight", GatedDeltaShape::kHeadSize);
  layer.mixer_out = block.matrix("ssm_out.weight", config.width, shape.output_width());
}

void add_feed_forward(const ModelConfig& config, Block& block, LayerLayout& layer) {
  const bool hybrid = config.architecture == "qwen35";
  layer.feed_forward_norm =
      block.values(hybrid ? "post_attention_norm.weight" : "ffn_norm.weight", config.width);
  layer.gate = block.matrix("ffn_gate.weight", config.feed_forward_width, config.width);
  layer.up = block.matrix("ffn_up.weight", config.feed_forward_width, config.width);
  layer.down = block.matrix("ffn_down.weight", config.width, config.feed_forward_width);
}

bool is_in_blocks(std::string_view name, size_t first, int count) {
  for (int i = 0; i < count; ++i) {
    if (name.starts_with(in_block(first + i, ""))) return true;
  }
  return false;
}

}  // namespace

std::string in_block(size_t block, std::string_view name) {
  return fmt::format("blk.{}.{}", block, name);
}

std::string Layout::add_matrix(std::string name, int rows, int columns) {
  return tensors.emplace_back(Entry{std::move(name), rows, columns, true}).name;
}

std::string Layout::add_values(std::string name, int columns, int rows) {
  return tensors.emplace_back(Entry{std::move(name), rows, columns, false}).name;
}

void Layout::add_layer(const ModelConfig& config, Mixer mixer, size_t block) {
  Block names(block, *this);
  LayerLayout& layer = layers.emplace_back();
  layer.mixer_norm = names.values("attn_norm.weight", config.width);
  (mixer == Mixer::kAttention ? add_attention : add_gated_delta)(config, names, layer);
  add_feed_forward(config, names, layer);
}

Layout layout_of(const ModelConfig& config) {
  Layout layout;
  layout.add_matrix(Layout::kTable, config.vocabulary, config.width);
  layout.add_values(Layout::kFinalNorm, config.width);
  if (!config.tied) layout.add_matrix(Layout::kHead, config.vocabulary, config.width);
  if (config.rotation.divided) layout.add_values(Layout::kRotationDivisors, config.rotation.pairs);
  for (const Mixer mixer : config.layers) layout.add_layer(config, mixer, layout.layers.size());
  return layout;
}

void check_shapes(const Checkpoint& checkpoint, const Layout& layout) {
  for (const Layout::Entry& wanted : layout.tensors) {
    const auto found = checkpoint.tensors().find(wanted.name);
    if (found == checkpoint.tensors().end()) fail("the model lacks the tensor {}", wanted.name);
    const TensorInfo& info = found->second;
    if (info.rows != wanted.rows || info.columns != wanted.columns) {
      fail("the tensor {} is {} x {}, but the model's settings call for {} x {}", wanted.name,
           info.rows, info.columns, wanted.rows, wanted.columns);
    }
  }
}

void check_tensors(const Checkpoint& checkpoint, const Layout& layout, int prediction_blocks) {
  check_shapes(checkpoint, layout);
  std::set<std::string_view> used;
  for (const Layout::Entry& wanted : layout.tensors) used.insert(wanted.name);
  for (const auto& [name, info] : checkpoint.tensors()) {
    if (used.contains(name) || is_in_blocks(name, layout.layers.size(), prediction_blocks))
      continue;
    fail("the model has the tensor {:?}, which Lockstep does not know how to apply", name);
  }
}

}  // namespace lockstep
