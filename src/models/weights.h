#pragma once

#include <memory>
#include <string>
#include <vector>

#include "formats/checkpoint.h"
#include "models/config.h"
#include "models/layer.h"
#include "models/layout.h"
#include "ops/backend.h"

namespace lockstep {

// An upper bound on what the layout's tensors take on the device.
size_t weight_bytes(const Checkpoint& checkpoint, const Layout& layout, const Device& device);

// Makes ops from a checkpoint's tensors. The host holds no more than one op's tensors at a time.
class WeightLoader {
 public:
  WeightLoader(Backend& backend, const Checkpoint& checkpoint, const ModelConfig& config);

  const ModelConfig& config() const { return config_; }

  // None for an empty name.
  std::vector<float> values(const std::string& name) const;
  std::vector<float> frequencies() const;
  Norm norm(const std::string& gain) const;

  std::shared_ptr<const TokenTable> token_table(const std::string& name) const;
  std::unique_ptr<Projection> projection(const std::vector<std::string>& matrices,
                                         const std::vector<std::string>& biases = {}) const;
  std::unique_ptr<GatedProjection> gate_and_up(const LayerLayout& layer) const;
  std::unique_ptr<ResidualProjection> residual(const std::string& matrix,
                                               const std::string& next_norm) const;
  Mixing mixing(Mixer mixer, const LayerLayout& names, KvFormat kv) const;
  // The norm is for Experts::add().
  std::unique_ptr<Experts> experts(const LayerLayout& names,
                                   const std::string& next_norm = {}) const;
  std::unique_ptr<HyperConnection> connection(const ConnectionLayout& names) const;
  std::unique_ptr<NgramLookup> ngram_lookup(const Ngrams& ngrams) const;
  std::unique_ptr<NgramInjection> ngram_injection(const Ngrams& ngrams,
                                                  const NgramLayout& names) const;
  Layer layer(Mixer mixer, const LayerLayout& names, const std::string& next_norm,
              KvFormat kv) const;

 private:
  // For the ops that take no rotated type.
  Tensor unrotated(const std::string& name) const;
  std::unique_ptr<Attention> attention(const LayerLayout& layer, KvFormat kv) const;
  std::unique_ptr<GatedDelta> gated_delta(const LayerLayout& layer) const;

  Backend& backend_;
  const Checkpoint& checkpoint_;
  const ModelConfig& config_;
};

}  // namespace lockstep
