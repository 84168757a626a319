#include "models/config.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "formats/architectures.h"
#include "formats/folder_tensors.h"
#include "models/keys.h"
#include "models/layout.h"
#include "models/stream_keys.h"

namespace lockstep {
namespace {

constexpr int kMaxPredictionBlocks = 16;
constexpr int kMaxVocabulary = 1 << 21;

int read_vocabulary(const Checkpoint& checkpoint) {
  const auto table = checkpoint.tensors().find(Layout::kTable);
  if (table == checkpoint.tensors().end()) fail("the model lacks the tensor {}", Layout::kTable);
  const int64_t rows = table->second.rows;
  if (rows < 1 || rows > kMaxVocabulary) {
    fail("the tensor {} has {} rows, but must have from 1 to {}", Layout::kTable, rows,
         kMaxVocabulary);
  }
  return static_cast<int>(rows);
}

std::vector<Mixer> read_hybrid_layers(const Keys& keys, int count) {
  std::vector<Mixer> layers(count, Mixer::kGatedDelta);
  const std::string list = keys.name("attention.recurrent_layers");
  if (!keys.metadata().has(list)) {
    const int interval = keys.integer("full_attention_interval", 1, kMaxLayers, 4);
    for (int i = interval - 1; i < count; i += interval) layers[i] = Mixer::kAttention;
    return layers;
  }
  const std::vector<int64_t>& recurrent = keys.metadata().integers(list);
  if (recurrent.size() < layers.size()) {
    fail("the model's {} has {} entries for {} layers", list, recurrent.size(), count);
  }
  for (int i = 0; i < count; ++i) {
    if (recurrent[i] == 0) layers[i] = Mixer::kAttention;
  }
  return layers;
}

GatedDeltaShape read_gated_delta(const Keys& keys, const Architecture& family) {
  const GatedDeltaShape shape{.key_heads = keys.integer("ssm.group_count", 1, kMaxHeads),
                              .value_heads = keys.integer("ssm.time_step_rank", 1, kMaxHeads),
                              .grouped = keys.integer(kGroupedHeads, 0, 1, 0) != 0,
                              .sigmoid_gate = family.streams};
  keys.require_multiple("ssm.time_step_rank", shape.value_heads, shape.key_heads);
  keys.require("ssm.conv_kernel", GatedDeltaShape::kConvTaps);
  keys.require("ssm.state_size", GatedDeltaShape::kHeadSize);
  keys.require("ssm.inner_size", shape.output_width());
  return shape;
}

// Settings that would change the maths without adding a tensor that gives them away.
void refuse_other_maths(const Keys& keys, int context) {
  keys.require("attention.causal", 1);
  if (keys.metadata().integer(keys.name("attention.sliding_window"), 0) < context) {
    keys.require("attention.sliding_window", 0);
  }
}

// A configuration that turns YaRN on often keeps the context that the model was trained for.
int read_context(const Keys& keys, const Rotation& rotation) {
  const int stated = keys.integer("context_length", 1, kMaxContext);
  if (!rotation.yarn) return stated;
  const double stretched = rotation.slowdown * rotation.yarn->trained_context;
  return static_cast<int>(std::clamp<double>(stretched, stated, kMaxContext));
}

// How much of the slowdown a pair takes, from 0 to 1.
double slowed_share(const Rotation& rotation, const Yarn& yarn, int pair) {
  const auto pair_that_makes = [&](double turns) {
    return rotation.pairs * std::log(yarn.trained_context / (2 * std::numbers::pi * turns)) /
           std::log(rotation.base);
  };
  const double first = std::max(std::floor(pair_that_makes(yarn.fast_turns)), 0.0);
  const double last =
      std::min(std::ceil(pair_that_makes(yarn.slow_turns)), 2.0 * rotation.pairs - 1);
  if (last == first) return pair > first ? 1 : 0;
  return std::clamp((pair - first) / (last - first), 0.0, 1.0);
}

}  // namespace

double Rotation::frequency(int pair) const {
  const double unscaled = std::pow(base, -static_cast<double>(pair) / pairs);
  const double share = yarn ? slowed_share(*this, *yarn, pair) : 1;
  return unscaled * (1 - share) + unscaled / slowdown * share;
}

int ModelConfig::count(Mixer mixer) const {
  return static_cast<int>(std::ranges::count(layers, mixer));
}

int ModelConfig::hidden_per_row() const {
  return feed_forward_width + experts.used * experts.hidden + experts.shared_hidden;
}

AttentionShape ModelConfig::attention_with(KvFormat format) const {
  AttentionShape shape = attention;
  shape.format = format;
  check_format(shape);
  return shape;
}

void refuse_drafter(const Checkpoint& checkpoint) {
  if (checkpoint.metadata().string("general.architecture", "") != kDflash.name) return;
  fail(
      "this is a DFlash drafter, which cannot run alone: give the model that it was made for, and "
      "this with --draft");
}

ModelConfig read_config(const Checkpoint& checkpoint) {
  refuse_drafter(checkpoint);
  const Architecture& family =
      find_gguf_architecture(checkpoint.metadata().string("general.architecture"));
  const Keys keys(checkpoint.metadata(), family.name);

  const int vocabulary = read_vocabulary(checkpoint);
  ModelConfig config = read_layer_sizes(keys, family);
  config.vocabulary = vocabulary;
  config.context = read_context(keys, config.rotation);
  refuse_other_maths(keys, config.context);

  const int blocks = keys.integer("block_count", 1, kMaxLayers);
  const int prediction_blocks =
      keys.integer("nextn_predict_layers", 0, std::min(blocks - 1, kMaxPredictionBlocks), 0);
  const int layers = blocks - prediction_blocks;
  config.layers =
      family.hybrid ? read_hybrid_layers(keys, layers) : std::vector(layers, Mixer::kAttention);

  if (config.count(Mixer::kGatedDelta) > 0) config.gated_delta = read_gated_delta(keys, family);
  if (family.streams) read_stream_keys(checkpoint, keys, config);

  config.rotation.divided = checkpoint.tensors().contains(Layout::kRotationDivisors);
  config.tied = !checkpoint.tensors().contains(Layout::kHead);
  config.biased = checkpoint.tensors().contains(Layout::kFirstBias);

  check_tensors(checkpoint, layout_of(config), prediction_blocks);
  return config;
}

}  // namespace lockstep
