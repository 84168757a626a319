// The sizes and tensors of a DFlash drafter.
#pragma once

#include <string>
#include <vector>

#include "formats/checkpoint.h"
#include "models/config.h"
#include "models/layout.h"
#include "ops/block_attention.h"
#include "ops/block_convolution.h"

namespace lockstep {

struct DflashConfig {
  static constexpr const char* kFeatures = "fc.weight";
  static constexpr const char* kFeatureNorm = "enc.output_norm.weight";
  static constexpr const char* kSelectorHidden = "selector_hidden.weight";
  static constexpr const char* kPredecessors = "selector_predecessor.weight";
  static constexpr const char* kSuccessors = "selector_successor.weight";

  // No layer sees further back, not even one of full attention.
  static constexpr int kMaxWindow = 8192;

  struct Reach {
    int window = 0;
    bool causal = false;
  };

  // The tensors of a sublayer's convolution. Empty in the first version.
  struct Convolution {
    std::string base, coefficients;
  };

  ModelConfig stack;
  std::vector<Reach> reaches;  // of each layer
  std::vector<int> taps;       // the target's layers whose outputs it reads
  int block = 0;               // the rows that it was trained on, the anchor included
  Token mask = 0;
  float logit_scale = 1;
  float logit_cap = 0;

  // Zero in the first version.
  BlockConvolutionShape convolution;
  int rank = 0;

  Layout layout;
  std::vector<Convolution> attention_convolutions, feed_forward_convolutions;  // of each layer

  bool second_version() const { return rank > 0; }
  int feature_width() const { return static_cast<int>(taps.size()) * stack.width; }
  BlockAttentionShape attention() const {
    return {stack.attention.query_heads, stack.attention.kv_heads, stack.attention.head_size};
  }
  int context_width() const {
    return static_cast<int>(reaches.size()) * attention().context_width();
  }
};

// Reads headers only. Fails, with the reason, unless Lockstep runs the drafter and it fits.
DflashConfig read_dflash_config(const Checkpoint& checkpoint, const ModelConfig& target);

}  // namespace lockstep
