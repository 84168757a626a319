#include "models/layout.h"

#include <set>
#include <string_view>

#include <fmt/format.h>

#include "base/error.h"
#include "formats/architectures.h"

namespace lockstep {
namespace {

// Adds the tensors of one block.
class Block {
 public:
  Block(std::string prefix, Layout& layout) : prefix_(std::move(prefix)), layout_(layout) {}

  // For the tensors whose names go on with `more`.
  Block with(const char* more) const { return {prefix_ + more, layout_}; }

  std::string matrix(const char* name, int rows, int columns) {
    return layout_.add_matrix(prefix_ + name, rows, columns);
  }
  std::string values(const char* name, int columns, int rows = 1) {
    return layout_.add_values(prefix_ + name, columns, rows);
  }

 private:
  std::string prefix_;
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
  if (const IndexerShape& indexer = shape.indexer; indexer.heads > 0) {
    layer.mixer_in.push_back(
        block.matrix("indexer.q_proj.weight", indexer.heads * indexer.head_size, config.width));
    layer.mixer_in.push_back(
        block.matrix("indexer.k_proj.weight", indexer.head_size, config.width));
    layer.index_query_norm = block.values("indexer.q_norm.weight", indexer.head_size);
    layer.index_key_norm = block.values("indexer.k_norm.weight", indexer.head_size);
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
  layer.gate = block.matrix("ffn_gate.weight", config.feed_forward_width, config.width);
  layer.up = block.matrix("ffn_up.weight", config.feed_forward_width, config.width);
  layer.down = block.matrix("ffn_down.weight", config.width, config.feed_forward_width);
}

void add_experts(const ModelConfig& config, Block& block, LayerLayout& layer) {
  const ExpertsShape& shape = config.experts;
  const int width = config.width;
  layer.experts = {.router = block.values("ffn_gate_inp.weight", width, shape.count),
                   .gate = block.matrix("ffn_gate_exps.weight", shape.count * shape.hidden, width),
                   .up = block.matrix("ffn_up_exps.weight", shape.count * shape.hidden, width),
                   .down = block.matrix("ffn_down_exps.weight", shape.count * width, shape.hidden),
                   .shared_gate = block.values("ffn_gate_inp_shexp.weight", width)};
  layer.gate = block.matrix("ffn_gate_shexp.weight", shape.shared_hidden, width);
  layer.up = block.matrix("ffn_up_shexp.weight", shape.shared_hidden, width);
  layer.down = block.matrix("ffn_down_shexp.weight", width, shape.shared_hidden);
}

ConnectionLayout add_connection(const StreamShape& shape, Block block, bool injects) {
  return {.norm = block.values("norm.weight", shape.values()),
          .down = block.matrix("down.weight", shape.rank, shape.values()),
          .up = block.matrix("up.weight", shape.values(), shape.rank),
          .inject = injects ? block.matrix("inject.weight", shape.count, shape.values()) : ""};
}

NgramLayout add_ngrams(const NgramShape& shape, const StreamShape& streams, Block block) {
  return {.key = block.matrix("key.weight", streams.values(), shape.width()),
          .value = block.matrix("value.weight", streams.width, shape.width()),
          .key_norm = block.values("norm_key.weight", streams.values()),
          .query_norm = block.values("norm_query.weight", streams.values()),
          .conv_norm = block.values("norm_conv.weight", streams.values()),
          .conv = block.values("conv1d.weight", NgramShape::kConvTaps, streams.values())};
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
  Block names(in_block(block, ""), *this);
  LayerLayout& layer = layers.emplace_back();
  if (config.streams.count > 0) {
    layer.to_mixer = add_connection(config.streams, names.with("hc_attn_"), true);
    layer.to_feed_forward = add_connection(config.streams, names.with("hc_ffn_"), true);
  } else {
    const bool hybrid = find_gguf_architecture(config.architecture).hybrid;
    layer.mixer_norm = names.values("attn_norm.weight", config.width);
    layer.feed_forward_norm =
        names.values(hybrid ? "post_attention_norm.weight" : "ffn_norm.weight", config.width);
  }
  (mixer == Mixer::kAttention ? add_attention : add_gated_delta)(config, names, layer);
  (config.experts.count > 0 ? add_experts : add_feed_forward)(config, names, layer);
}

Layout layout_of(const ModelConfig& config) {
  Layout layout;
  layout.add_matrix(Layout::kTable, config.vocabulary, config.width);
  if (config.streams.count > 0) {
    layout.to_head = add_connection(config.streams, {"output_hc_", layout}, false);
  } else {
    layout.add_values(Layout::kFinalNorm, config.width);
  }
  if (!config.tied) layout.add_matrix(Layout::kHead, config.vocabulary, config.width);
  if (config.rotation.divided) layout.add_values(Layout::kRotationDivisors, config.rotation.pairs);
  for (const Mixer mixer : config.layers) layout.add_layer(config, mixer, layout.layers.size());
  if (const auto& ngrams = config.ngrams) {
    layout.ngrams =
        add_ngrams(ngrams->lookup.shape, config.streams, {in_block(ngrams->layer, "ple_"), layout});
    layout.on_host = ngrams->table;
  }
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
  std::set<std::string_view> used(layout.on_host.begin(), layout.on_host.end());
  for (const Layout::Entry& wanted : layout.tensors) used.insert(wanted.name);
  for (const auto& [name, info] : checkpoint.tensors()) {
    if (used.contains(name) || is_in_blocks(name, layout.layers.size(), prediction_blocks))
      continue;
    fail("the model has the tensor {:?}, which Lockstep does not know how to apply", name);
  }
}

}  // namespace lockstep
