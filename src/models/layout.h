// The tensors that a configuration calls for, under GGUF's names.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "formats/checkpoint.h"
#include "models/config.h"

namespace lockstep {

// Which tensor plays which part. A part that is lacking has an empty name.

struct ConnectionLayout {
  std::string norm, down, up, inject;
};

struct ExpertsLayout {
  std::string router, gate, up, down, shared_gate;
};

struct NgramLayout {
  std::string key, value, key_norm, query_norm, conv_norm, conv;
};

struct LayerLayout {
  std::string mixer_norm;
  std::vector<std::string> mixer_in;  // in the order that the mixer reads them
  std::vector<std::string> biases;    // of those, or none
  std::string query_norm, key_norm, index_query_norm, index_key_norm;
  std::string conv, decay, decay_bias, state_norm;
  std::string mixer_out;
  std::string feed_forward_norm;
  std::string gate, up, down;  // with experts, the shared one's
  ExpertsLayout experts;
  ConnectionLayout to_mixer, to_feed_forward;  // with streams, in place of the two norms
};

struct Layout {
  static constexpr const char* kTable = "token_embd.weight";
  static constexpr const char* kHead = "output.weight";
  static constexpr const char* kFinalNorm = "output_norm.weight";
  static constexpr const char* kRotationDivisors = "rope_freqs.weight";
  static constexpr const char* kFirstBias = "blk.0.attn_q.bias";

  struct Entry {
    std::string name;
    int64_t rows = 0;
    int64_t columns = 0;
    bool packed = false;  // a matrix that a back end lays out; the others become FP32 values
  };

  std::vector<LayerLayout> layers;
  ConnectionLayout to_head;  // with streams, in place of the final norm
  NgramLayout ngrams;
  std::vector<Entry> tensors;        // all that the device holds
  std::vector<std::string> on_host;  // the others

  // These list a tensor, and return its name.
  std::string add_matrix(std::string name, int rows, int columns);
  std::string add_values(std::string name, int columns, int rows = 1);

  void add_layer(const ModelConfig& config, Mixer mixer, size_t block);

  std::string norm_after(size_t layer) const {
    return layer + 1 < layers.size() ? layers[layer + 1].mixer_norm : kFinalNorm;
  }
};

std::string in_block(size_t block, std::string_view name);

Layout layout_of(const ModelConfig& config);

// Fails, naming the tensor, if one of the layout's is missing or has another shape.
void check_shapes(const Checkpoint& checkpoint, const Layout& layout);

// The same, and if one of the checkpoint's has no part to play.
// The blocks of a multi-token prediction head, which follow the layers, are passed over.
void check_tensors(const Checkpoint& checkpoint, const Layout& layout, int prediction_blocks);

}  // namespace lockstep
