#pragma once

#include <memory>
#include <string>
#include <vector>

#include "formats/checkpoint.h"
#include "models/config.h"
#include "models/layout.h"
#include "ops/backend.h"

namespace lockstep {

// Makes ops from a checkpoint's tensors. The host holds no more than one op's tensors at a time.
class WeightLoader {
 public:
  WeightLoader(Backend& backend, const Checkpoint& checkpoint, const ModelConfig& config);

  Norm norm(const std::string& gain) const;
  std::shared_ptr<const TokenTable> token_table(const std::string& name) const;
  std::unique_ptr<Projection> mixer_in(const LayerLayout& layer) const;
  std::unique_ptr<Attention> attention(const LayerLayout& layer, KvFormat kv) const;
  std::unique_ptr<GatedDelta> gated_delta(const LayerLayout& layer) const;
  std::unique_ptr<GatedProjection> gate_and_up(const LayerLayout& layer) const;
  std::unique_ptr<ResidualProjection> residual(const std::string& matrix,
                                               const std::string& next_norm) const;

 private:
  // None for an empty name.
  std::vector<float> values(const std::string& name) const;
  std::vector<float> frequencies() const;

  Backend& backend_;
  const Checkpoint& checkpoint_;
  const ModelConfig& config_;
};

}  // namespace lockstep
