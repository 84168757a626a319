// What kind of model a checkpoint holds, and its sizes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "formats/checkpoint.h"
#include "ops/attention.h"
#include "ops/experts.h"
#include "ops/gated_delta.h"
#include "ops/hyper_connection.h"
#include "ops/ngram.h"

namespace lockstep {

// What lets the rows of a layer see earlier ones.
enum class Mixer { kAttention, kGatedDelta };

// YaRN spares the pairs that turn often within the context that a model was trained for.
struct Yarn {
  int trained_context = 0;
  double fast_turns = 0;  // a pair that turns more often keeps its frequency
  double slow_turns = 0;  // one that turns less often takes the whole slowdown
};

// Pair i of a head turns by position x base^(-i / pairs) / slowdown, and is multiplied by the gain.
struct Rotation {
  int pairs = 0;
  double base = 0;
  double slowdown = 1;
  bool divided = false;  // a tensor holds a further divisor for each pair
  double gain = 1;
  std::optional<Yarn> yarn;

  double frequency(int pair) const;
};

// The embedding of each row's last few tokens, which is added to the streams before one layer.
struct Ngrams {
  int layer = 0;
  NgramLookupSpec lookup;          // all but its table
  std::vector<std::string> table;  // the tensors that hold its rows
};

// A plain transformer is a hybrid whose layers are all attention.
struct ModelConfig {
  std::string architecture;  // GGUF's name
  int vocabulary = 0;        // rows of the token table, padding included
  int width = 0;
  int feed_forward_width = 0;  // zero with experts
  int context = 0;             // the longest sequence that it was made for
  float epsilon = 0;
  std::vector<Mixer> layers;

  AttentionShape attention;  // the user chooses its `format`, not the checkpoint
  Rotation rotation;
  GatedDeltaShape gated_delta;  // zero without such layers
  ExpertsShape experts;         // zero in a dense model
  StreamShape streams;          // zero with a single residual
  std::optional<Ngrams> ngrams;

  bool tied = false;        // the head is the token table
  bool biased = false;      // queries, keys and values have a bias
  bool head_norms = false;  // queries and keys are normed

  int count(Mixer mixer) const;
  // The hidden values that a row computes in a layer, with experts or without.
  int hidden_per_row() const;
  // Fails if the format cannot hold these heads.
  AttentionShape attention_with(KvFormat format) const;
};

// Fails, saying so, if a drafter stands where a model should.
void refuse_drafter(const Checkpoint& checkpoint);

// Reads headers only. Fails, naming the key or the tensor, unless the model is one that Lockstep
// runs and has exactly the tensors that its sizes call for.
ModelConfig read_config(const Checkpoint& checkpoint);

}  // namespace lockstep
