#include "models/keys.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

constexpr int kMaxHeadSize = 256;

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

Rotation with_yarn(const Keys& keys, Rotation rotation) {
  if (!keys.metadata().has(keys.name("rope.scaling.factor"))) {
    fail("the model's {} is yarn, but it lacks {}", keys.name("rope.scaling.type"),
         keys.name("rope.scaling.factor"));
  }
  keys.require("rope.scaling.yarn_ext_factor", 1);
  keys.require("rope.scaling.yarn_log_multiplier", 0);
  if (rotation.base == 1) fail("YaRN needs a {} above 1", keys.name("rope.freq_base"));
  rotation.slowdown = keys.number("rope.scaling.factor", 1, 1e6);
  rotation.gain =
      keys.number("rope.scaling.yarn_attn_factor", 1, 10, 1 + 0.1 * std::log(rotation.slowdown));

  const char* trained = "rope.scaling.original_context_length";
  if (!keys.metadata().has(keys.name(trained))) trained = "context_length";
  const double slow_turns = keys.number("rope.scaling.yarn_beta_slow", 1e-6, 1e6, 1);
  rotation.yarn = {.trained_context = keys.integer(trained, 1, kMaxContext),
                   .fast_turns = keys.number("rope.scaling.yarn_beta_fast", slow_turns, 1e6, 32),
                   .slow_turns = slow_turns};
  return rotation;
}

Rotation read_rotation(const Keys& keys, int head_size) {
  const int turned = keys.integer("rope.dimension_count", 2, head_size, head_size);
  keys.require_multiple("rope.dimension_count", turned, 2);
  Rotation rotation{.pairs = turned / 2, .base = keys.number("rope.freq_base", 1, 1e15, 1e4)};

  const std::string type_key = keys.name("rope.scaling.type");
  const std::string type = keys.metadata().string(type_key, "linear");
  if (type == "none") return rotation;
  if (type == "yarn") return with_yarn(keys, rotation);
  if (type != "linear") {
    fail("the model's {} is {:?}, but Lockstep supports only linear and yarn", type_key, type);
  }
  // Older files use the second key, and write zero for no scaling.
  const double factor =
      keys.number("rope.scaling.factor", 0, 1e6, keys.number("rope.scale_linear", 0, 1e6, 1));
  if (factor > 0) rotation.slowdown = factor;
  return rotation;
}

ExpertsShape read_experts(const Keys& keys) {
  const int count = keys.integer("expert_count", 1, ExpertsShape::kMaxCount);
  return {.count = count,
          .used = keys.integer("expert_used_count", 1, std::min(count, ExpertsShape::kMaxUsed)),
          .hidden = keys.integer("expert_feed_forward_length", 1, kMaxWidth),
          .shared_hidden = keys.integer("expert_shared_feed_forward_length", 1, kMaxWidth)};
}

}  // namespace

ModelConfig read_layer_sizes(const Keys& keys, const Architecture& family) {
  keys.require("rope.scaling.attn_factor", 1);
  ModelConfig config{.architecture = std::string(family.name)};
  config.width = keys.integer("embedding_length", 1, kMaxWidth);
  if (family.experts) {
    config.experts = read_experts(keys);
  } else {
    keys.require("expert_count", 0);
    config.feed_forward_width = keys.integer("feed_forward_length", 1, kMaxWidth);
  }
  config.epsilon = static_cast<float>(keys.number("attention.layer_norm_rms_epsilon", 1e-20, 1));
  config.attention = read_attention(keys, config.width, family.hybrid);
  config.rotation = read_rotation(keys, config.attention.head_size);
  config.head_norms = family.hybrid || family.drafter || family.name == "qwen3";
  return config;
}

}  // namespace lockstep
