// Models with random weights, for tests that compare the engine with itself.
#pragma once

#include "engine/support.h"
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

// A hybrid with random weights and an MTP head, which is quick even under a sanitizer. Two of its
// layers have pages.
inline EditedCheckpoint tiny_model() {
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
  const ModelConfig config{.architecture = "qwen35",
                           .vocabulary = 2048,
                           .width = 64,
                           .feed_forward_width = 64,
                           .layers = {kAttention, kGatedDelta, kAttention},
                           .attention = {2, 1, 64, true},
                           .gated_delta = {1, 1},
                           .head_norms = true};
  Layout layout = layout_of(config);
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
