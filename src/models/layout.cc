#include "models/layout.h"

#include <set>
#include <string_view>

#include <fmt/format.h>

#include "base/error.h"

namespace lockstep {
namespace {

std::string block_prefix(size_t block) { return fmt::format("blk.{}.", block); }

// Names the tensors of one block, and lists each with its shape.
class Block {
 public:
  Block(size_t index, std::vector<Layout::Entry>& tensors)
      : prefix_(block_prefix(index)), tensors_(tensors) {}

  std::string matrix(const char* name, int rows, int columns) {
    return tensors_.emplace_back(Layout::Entry{prefix_ + name, rows, columns, true}).name;
  }
  std::string values(const char* name, int columns, int rows = 1) {
    return tensors_.emplace_back(Layout::Entry{prefix_ + name, rows, columns, false}).name;
  }

 private:
  std::string prefix_;
  std::vector<Layout::Entry>& tensors_;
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
    if (name.starts_with(block_prefix(first + i))) return true;
  }
  return false;
}

}  // namespace

Layout layout_of(const ModelConfig& config) {
  Layout layout;
  layout.tensors = {{Layout::kTable, config.vocabulary, config.width, true},
                    {Layout::kFinalNorm, 1, config.width, false}};
  if (!config.tied)
    layout.tensors.push_back({Layout::kHead, config.vocabulary, config.width, true});
  if (config.rotation.divided) {
    layout.tensors.push_back({Layout::kRotationDivisors, 1, config.rotation.pairs, false});
  }
  for (const Mixer mixer : config.layers) {
    Block block(layout.layers.size(), layout.tensors);
    LayerLayout& layer = layout.layers.emplace_back();
    layer.mixer_norm = block.values("attn_norm.weight", config.width);
    (mixer == Mixer::kAttention ? add_attention : add_gated_delta)(config, block, layer);
    add_feed_forward(config, block, layer);
  }
  return layout;
}

void check_tensors(const Checkpoint& checkpoint, const Layout& layout, int prediction_blocks) {
  std::set<std::string_view> used;
  for (const Layout::Entry& wanted : layout.tensors) {
    const auto found = checkpoint.tensors().find(wanted.name);
    if (found == checkpoint.tensors().end()) fail("the model lacks the tensor {}", wanted.name);
    const TensorInfo& info = found->second;
    if (info.rows != wanted.rows || info.columns != wanted.columns) {
      fail("the tensor {} is {} x {}, but the model's settings call for {} x {}", wanted.name,
           info.rows, info.columns, wanted.rows, wanted.columns);
    }
    used.insert(wanted.name);
  }
  for (const auto& [name, info] : checkpoint.tensors()) {
    if (used.contains(name) || is_in_blocks(name, layout.layers.size(), prediction_blocks))
      continue;
    fail("the model has the tensor {:?}, which Lockstep does not know how to apply", name);
  }
}

}  // namespace lockstep
