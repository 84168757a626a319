#include "models/dflash_config.h"

#include <algorithm>

#include <fmt/format.h>

#include "models/keys.h"
#include "ops/selector.h"

namespace lockstep {
namespace {

// With these, no product of sizes overflows.
constexpr int kMaxDrafterLayers = 64;
constexpr int kMaxTaps = 64;
constexpr int kMaxRank = 1024;
constexpr int kTapGroup = 32;  // what Tap asks of the width

void refuse_other_maths(const Keys& keys, const ModelConfig& stack) {
  for (const char* key : {"embedding_scale", "attention.value_scale"}) keys.require(key, 1);
  keys.require("sample_from_anchor", 0);
  keys.require("rope.dimension_count", stack.attention.head_size);
  if (stack.rotation.slowdown != 1 || stack.rotation.yarn) {
    fail("{} is not supported", keys.name("rope.scaling"));
  }
  keys.require_multiple("embedding_length", stack.width, kTapGroup);
}

void require_as_target(const char* what, int64_t own, int64_t targets) {
  if (own != targets) {
    fail("it was made for a model whose {} is {}, but this one's is {}", what, own, targets);
  }
}

// Not every file says all of this.
void check_fit(const Checkpoint& checkpoint, const Keys& keys, int width,
               const ModelConfig& target) {
  const Metadata& metadata = checkpoint.metadata();
  const auto stated = [&](const char* key, int64_t fallback) {
    return metadata.integer(keys.name(key), fallback);
  };
  require_as_target("width", width, target.width);
  const int64_t layers = std::ssize(target.layers);
  require_as_target("number of layers", stated("num_target_layers", layers), layers);

  constexpr const char* kTokens = "tokenizer.ggml.tokens";
  int64_t vocabulary =
      metadata.has(kTokens) ? std::ssize(metadata.strings(kTokens)) : target.vocabulary;
  const auto codebook = checkpoint.tensors().find(DflashConfig::kPredecessors);
  if (codebook != checkpoint.tensors().end()) vocabulary = codebook->second.rows;
  require_as_target("vocabulary", stated("vocab_size", vocabulary), target.vocabulary);
}

std::vector<int> read_taps(const Keys& keys, const ModelConfig& target) {
  const std::string key = keys.name("target_layers");
  const std::vector<int64_t>& entered = keys.metadata().integers(key);
  if (entered.empty() || entered.size() > kMaxTaps) {
    fail("{} has {} entries, but must have from 1 to {}", key, entered.size(), kMaxTaps);
  }
  std::vector<int> taps;
  taps.reserve(entered.size());
  for (const int64_t layer : entered) {
    if (layer < 1 || layer > std::ssize(target.layers)) {
      fail("it reads the state after {} layers ({}), but the model's are from 1 to {}", layer, key,
           target.layers.size());
    }
    if (std::ranges::count(entered, layer) > 1) fail("{} holds {} twice", key, layer);
    taps.push_back(static_cast<int>(layer - 1));
  }
  return taps;
}

Token read_mask(const Metadata& metadata, const ModelConfig& target) {
  const int64_t mask = metadata.integer("tokenizer.ggml.mask_token_id");
  if (mask < 0 || mask >= target.vocabulary) {
    fail("its mask token is {}, but the model's vocabulary has {} rows", mask, target.vocabulary);
  }
  return static_cast<Token>(mask);
}

// Where a file does not say which layers are causal, the sliding ones are.
std::vector<DflashConfig::Reach> read_reaches(const Keys& keys, int layers) {
  const int window = keys.integer("attention.sliding_window", 0, INT32_MAX, 0);
  const std::string key = keys.name("attention.sliding_window_pattern");
  const std::vector<int64_t> pattern = keys.metadata().has(key)
                                           ? keys.metadata().integers(key)
                                           : std::vector<int64_t>(layers, window > 0 ? 1 : 0);
  if (std::ssize(pattern) != layers) {
    fail("{} has {} entries for {} layers", key, pattern.size(), layers);
  }
  std::vector<DflashConfig::Reach> reaches;
  reaches.reserve(layers);
  for (const int64_t entry : pattern) {
    const bool sliding = entry != 0;
    if (sliding && window == 0) fail("{} has sliding layers, but there is no window", key);
    reaches.push_back({.window = std::min(sliding ? window : INT32_MAX, DflashConfig::kMaxWindow),
                       .causal = keys.integer("attention.causal", 0, 1, sliding ? 1 : 0) != 0});
  }
  return reaches;
}

void read_second_version(const Keys& keys, DflashConfig& config) {
  const int width = config.stack.width;
  config.rank = keys.integer("selector_rank", 1, kMaxRank);
  keys.require("selector_top_k", kCandidates);
  config.convolution = {
      .width = width,
      .taps = keys.integer("conv_kernel_size", 1, BlockConvolutionShape::kMaxTaps),
      .group_size = keys.integer("conv_group_size", 1, width)};
  keys.require_multiple("embedding_length", width, config.convolution.group_size);
}

DflashConfig::Convolution add_convolution(DflashConfig& config, const std::string& sublayer) {
  if (!config.second_version()) return {};
  const BlockConvolutionShape& shape = config.convolution;
  DflashConfig::Convolution names;
  names.base = config.layout.add_values(sublayer + "_conv_base", shape.width, 2 * shape.taps);
  names.coefficients =
      config.layout.add_matrix(sublayer + "_conv_proj.weight", shape.coefficients(), shape.width);
  return names;
}

void lay_out(DflashConfig& config) {
  const ModelConfig& stack = config.stack;
  Layout& layout = config.layout;
  layout.add_matrix(DflashConfig::kFeatures, stack.width, config.feature_width());
  layout.add_values(DflashConfig::kFeatureNorm, stack.width);
  layout.add_values(Layout::kFinalNorm, stack.width);
  for (size_t i = 0; i < stack.layers.size(); ++i) {
    layout.add_layer(stack, Mixer::kAttention, i);
    config.attention_convolutions.push_back(add_convolution(config, in_block(i, "attn")));
    config.feed_forward_convolutions.push_back(add_convolution(config, in_block(i, "ffn")));
  }
  if (!config.second_version()) return;
  layout.add_matrix(DflashConfig::kSelectorHidden, config.rank, stack.width);
  layout.add_matrix(DflashConfig::kPredecessors, stack.vocabulary, config.rank);
  layout.add_matrix(DflashConfig::kSuccessors, stack.vocabulary, config.rank);
}

}  // namespace

DflashConfig read_dflash_config(const Checkpoint& checkpoint, const ModelConfig& target) try {
  const std::string architecture = checkpoint.metadata().string("general.architecture");
  if (architecture != kDflash.name) {
    fail("it is a {} model, not a DFlash or DFlash2 drafter", architecture);
  }
  const Keys keys(checkpoint.metadata(), kDflash.name);
  DflashConfig config;
  config.stack = read_layer_sizes(keys, kDflash);
  check_fit(checkpoint, keys, config.stack.width, target);
  refuse_other_maths(keys, config.stack);

  const int layers = keys.integer("block_count", 1, kMaxDrafterLayers);
  config.stack.layers.assign(layers, Mixer::kAttention);
  config.stack.vocabulary = target.vocabulary;
  config.reaches = read_reaches(keys, layers);
  config.taps = read_taps(keys, target);
  config.block = keys.integer("block_size", 2, INT32_MAX, kMaxTreeRows);
  config.mask = read_mask(checkpoint.metadata(), target);
  config.logit_scale = static_cast<float>(keys.number("logit_scale", 1e-6, 1e6, 1));
  config.logit_cap = static_cast<float>(keys.number("final_logit_softcapping", 0, 1e6, 0));
  if (checkpoint.tensors().contains(DflashConfig::kSelectorHidden)) {
    read_second_version(keys, config);
  }

  lay_out(config);
  check_tensors(checkpoint, config.layout, 0);
  return config;
} catch (const Error& error) {
  fail("cannot use the drafter: {}", error.what());
}

}  // namespace lockstep
