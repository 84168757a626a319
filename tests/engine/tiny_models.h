// Models with random weights, for tests that compare the engine with itself.
#pragma once

#include "engine/support.h"
#include "formats/ngram_table.h"
#include "models/dflash_config.h"
#include "models/layout.h"

namespace lockstep::testing {

inline Tensor float_tensor(int64_t rows, std::vector<float> values) {
  const auto owner = std::make_shared<std::vector<float>>(std::move(values));
  return {{DType::kF32, rows, std::ssize(*owner) / rows}, std::as_bytes(std::span(*owner)), owner};
}

inline void fill_at_random(EditedCheckpoint& edited, const Layout& layout) {
  edited.infos.clear();
  Random random(1);
  for (const auto& [name, rows, columns, packed] : layout.tensors) {
    // A decay must be negative, and the other vectors may as well be.
    edited.replace(name, packed
                             ? random_tensor(random, DType::kQ8_0, rows, columns)
                             : float_tensor(rows, normal_values(random, rows * columns, 0.1F, -1)));
  }
}

enum class Family { kDense, kExperts, kStreams };

// Gives a dense model's keys and sizes those of a family with experts.
inline void add_experts(Family family, Metadata& keys, ModelConfig& config) {
  config.architecture = family == Family::kStreams ? "qwen4exp" : "qwen35moe";
  const auto set = [&](std::string_view key, Metadata::Value value) {
    keys.set(fmt::format("{}.{}", config.architecture, key), std::move(value));
  };
  for (const Metadata dense = keys; const auto& [key, value] : dense.values()) {
    if (key.starts_with("qwen35.")) set(key.substr(7), value);
  }
  keys.set("general.architecture", config.architecture);
  config.experts = {.count = 6, .used = 2, .hidden = 32, .shared_hidden = 32};
  set("expert_count", 6);
  set("expert_used_count", 2);
  set("expert_feed_forward_length", 32);
  set("expert_shared_feed_forward_length", 32);
  if (family != Family::kStreams) return;

  using List = std::vector<int64_t>;
  config.streams = {.count = 4, .width = 64, .rank = 32};
  set("hyper_connection.count", 4);
  set("hyper_connection.low_rank", 32);
  config.attention.indexer = {.heads = 2, .head_size = 64};
  set("attention.indexer.head_count", 2);
  set("attention.indexer.key_length", 64);
  set("attention.indexer.top_k", 24);
  set("attention.compress_ratios", List{4, 0, 4, 4});
  config.ngrams = {.layer = 1, .lookup = {.shape = {.length = 3, .heads = 1, .head_size = 32}}};
  set("ple.layers", List{1});
  set("ple.ngram_size", 3);
  set("ple.heads_per_ngram", 1);
  set("embedding_length_per_layer_input", 32);
  set("ple.eos_token_id", 2);
  set("ple.layer_multipliers", List{1000003, 7000001, 9000011});
  set("ple.head_vocab_sizes", List{61, 67});
  set("ple.head_offsets", List{0, 61});
}

// A hybrid with random weights and an MTP head, which is quick even under a sanitizer. Two of its
// layers have pages.
inline EditedCheckpoint tiny_model(Family family = Family::kDense) {
  using enum Mixer;
  EditedCheckpoint edited(pocket_gguf());
  edited.set_keys({{"block_count", 4},
                   {"embedding_length", 64},
                   {"feed_forward_length", 64},
                   {"attention.head_count", 2},
                   {"attention.head_count_kv", 1},
                   {"attention.key_length", 64},
                   {"attention.value_length", 64},
                   {"ssm.group_count", 1},
                   {"ssm.time_step_rank", 1},
                   {"ssm.inner_size", 128}});
  edited.keys.set("qwen35.attention.recurrent_layers", std::vector<int64_t>{0, 1, 0, 0});
  ModelConfig config{.architecture = "qwen35",
                     .vocabulary = 2048,
                     .width = 64,
                     .feed_forward_width = 64,
                     .layers = {kAttention, kGatedDelta, kAttention},
                     .attention = {2, 1, 64, true},
                     .gated_delta = {1, 1},
                     .head_norms = true};
  if (family != Family::kDense) add_experts(family, edited.keys, config);
  Layout layout = layout_of(config);
  if (config.ngrams) layout.add_matrix(std::string(kNgramTable), 128, 32);
  layout.add_layer(config, kAttention, 3);
  layout.add_matrix("blk.3.nextn.eh_proj.weight", 64, 128);
  for (const char* norm : {"enorm", "hnorm", "shared_head_norm"}) {
    layout.add_values(fmt::format("blk.3.nextn.{}.weight", norm), 64);
  }
  fill_at_random(edited, layout);
  return edited;
}

// A DFlash2 drafter for it: pocket's, at a quarter of its sizes.
inline EditedCheckpoint tiny_drafter() {
  EditedCheckpoint edited(pocket_dflash2());
  Layout layout = read_dflash_config(edited, read_config(*pocket_gguf())).layout;
  for (Layout::Entry& tensor : layout.tensors) {
    for (int64_t* size : {&tensor.rows, &tensor.columns}) {
      if (*size > 4 && *size < kPocketTokens) *size /= 4;
    }
    // The selector's rank stays, as a whole number of blocks.
    if (tensor.name == DflashConfig::kSelectorHidden) tensor.rows = 64;
    if (tensor.rows > kPocketTokens) tensor.columns = 64;
  }
  for (const auto& [key, value] : {std::pair{"embedding_length", 64},
                                   {"feed_forward_length", 128},
                                   {"attention.key_length", 32},
                                   {"attention.value_length", 32},
                                   {"rope.dimension_count", 32},
                                   {"num_target_layers", 3}}) {
    edited.keys.set(std::string("dflash.") + key, int64_t{value});
  }
  fill_at_random(edited, layout);
  return edited;
}

}  // namespace lockstep::testing
