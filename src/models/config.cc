#include "models/config.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "formats/architectures.h"
#include "models/layout.h"

namespace lockstep {
namespace {

// Far above any real model's, and low enough that no product of sizes overflows.
constexpr int kMaxLayers = 1024;
constexpr int kMaxPredictionBlocks = 16;
constexpr int kMaxHeads = 1024;
constexpr int kMaxHeadSize = 256;
constexpr int kMaxWidth = 1 << 18;
constexpr int kMaxVocabulary = 1 << 21;
constexpr int kMaxContext = 1 << 24;  // positions are exact in FP32

// The keys of one architecture, each checked as it is read.
class Keys {
 public:
  Keys(const Metadata& metadata, std::string_view architecture)
      : metadata_(metadata), architecture_(architecture) {}

  const Metadata& metadata() const { return metadata_; }
  std::string name(std::string_view key) const { return fmt::format("{}.{}", architecture_, key); }

  int integer(std::string_view key, int least, int most, std::optional<int> fallback = {}) const {
    return static_cast<int>(within(key, metadata_.integer(name(key), fallback), least, most));
  }

  double number(std::string_view key, double least, double most,
                std::optional<double> fallback = {}) const {
    return within(key, metadata_.number(name(key), fallback), least, most);
  }

  // The key is absent, or has the only value that the ops implement.
  void require(std::string_view key, double supported) const {
    const double value = metadata_.number(name(key), supported);
    if (value != supported) {
      fail("the model's {} is {}, but Lockstep supports only {}", name(key), value, supported);
    }
  }

  void require_multiple(std::string_view key, int value, int divisor) const {
    if (value % divisor != 0) {
      fail("the model's {} is {}, but must be a multiple of {}", name(key), value, divisor);
    }
  }

 private:
  template <class Value, class Bound>
  Value within(std::string_view key, Value value, Bound least, Bound most) const {
    if (value >= least && value <= most) return value;
    fail("the model's {} is {}, but must be from {} to {}", name(key), value, least, most);
  }

  const Metadata& metadata_;
  std::string_view architecture_;
};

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

AttentionShape read_attention(const Keys& keys, int width, bool gated) {
  AttentionShape shape{.gated = gated};
  shape.query_heads = keys.integer("attention.head_count", 1, kMaxHeads);
  shape.kv_heads = keys.integer("attention.head_count_kv", 1, kMaxHeads, shape.query_heads);
  keys.require_multiple("attention.head_count", shape.query_heads, shape.kv_heads);
  shape.head_size =
      keys.integer("attention.key_length", kKvGroup, kMaxHeadSize, width / shape.query_heads);
  keys.require_multiple("attention.key_length", shape.head_size, kKvGroup);
  keys.require("attention.value_length", shape.head_size);
  return shape;
}

Rotation read_rotation(const Keys& keys, int head_size) {
  const int turned = keys.integer("rope.dimension_count", 2, head_size, head_size);
  keys.require_multiple("rope.dimension_count", turned, 2);
  Rotation rotation{.pairs = turned / 2, .base = keys.number("rope.freq_base", 1, 1e15, 1e4)};

  const std::string type_key = keys.name("rope.scaling.type");
  const std::string type = keys.metadata().string(type_key, "linear");
  if (type == "none") return rotation;
  if (type != "linear") {
    fail("the model's {} is {:?}, but Lockstep supports only linear scaling", type_key, type);
  }
  // Older files use the second key, and write zero for no scaling.
  const double factor =
      keys.number("rope.scaling.factor", 0, 1e6, keys.number("rope.scale_linear", 0, 1e6, 1));
  if (factor > 0) rotation.slowdown = factor;
  return rotation;
}

GatedDeltaShape read_gated_delta(const Keys& keys) {
  const GatedDeltaShape shape{.key_heads = keys.integer("ssm.group_count", 1, kMaxHeads),
                              .value_heads = keys.integer("ssm.time_step_rank", 1, kMaxHeads)};
  keys.require_multiple("ssm.time_step_rank", shape.value_heads, shape.key_heads);
  keys.require("ssm.conv_kernel", GatedDeltaShape::kConvTaps);
  keys.require("ssm.state_size", GatedDeltaShape::kHeadSize);
  keys.require("ssm.inner_size", shape.output_width());
  return shape;
}

// Settings that would change the maths without adding a tensor that gives them away.
void refuse_other_maths(const Keys& keys, int context) {
  keys.require("expert_count", 0);
  keys.require("attention.causal", 1);
  keys.require("rope.scaling.attn_factor", 1);
  if (keys.metadata().integer(keys.name("attention.sliding_window"), 0) < context) {
    keys.require("attention.sliding_window", 0);
  }
}

}  // namespace

int ModelConfig::count(Mixer mixer) const {
  return static_cast<int>(std::ranges::count(layers, mixer));
}

AttentionShape ModelConfig::attention_with(KvFormat format) const {
  AttentionShape shape = attention;
  shape.format = format;
  return shape;
}

ModelConfig read_config(const Checkpoint& checkpoint) {
  ModelConfig config{.architecture = checkpoint.metadata().string("general.architecture")};
  const Architecture& family = find_gguf_architecture(config.architecture);
  const Keys keys(checkpoint.metadata(), family.name);

  config.vocabulary = read_vocabulary(checkpoint);
  config.width = keys.integer("embedding_length", 1, kMaxWidth);
  config.context = keys.integer("context_length", 1, kMaxContext);
  refuse_other_maths(keys, config.context);
  config.feed_forward_width = keys.integer("feed_forward_length", 1, kMaxWidth);
  config.epsilon = static_cast<float>(keys.number("attention.layer_norm_rms_epsilon", 1e-20, 1));

  const int blocks = keys.integer("block_count", 1, kMaxLayers);
  const int prediction_blocks =
      keys.integer("nextn_predict_layers", 0, std::min(blocks - 1, kMaxPredictionBlocks), 0);
  const int layers = blocks - prediction_blocks;
  config.layers =
      family.hybrid ? read_hybrid_layers(keys, layers) : std::vector(layers, Mixer::kAttention);

  config.attention = read_attention(keys, config.width, family.hybrid);
  config.rotation = read_rotation(keys, config.attention.head_size);
  if (config.count(Mixer::kGatedDelta) > 0) config.gated_delta = read_gated_delta(keys);

  config.rotation.divided = checkpoint.tensors().contains(Layout::kRotationDivisors);
  config.tied = !checkpoint.tensors().contains(Layout::kHead);
  config.biased = checkpoint.tensors().contains(Layout::kFirstBias);
  config.head_norms = family.hybrid || family.name == "qwen3";

  check_tensors(checkpoint, layout_of(config), prediction_blocks);
  return config;
}

}  // namespace lockstep
