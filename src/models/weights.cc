#include "models/weights.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "formats/codec.h"

namespace lockstep {

size_t weight_bytes(const Checkpoint& checkpoint, const Layout& layout, const Device& device) {
  size_t bytes = 0;
  for (const Layout::Entry& tensor : layout.tensors) {
    bytes += tensor.packed ? device.weight_bytes(checkpoint.tensors().at(tensor.name))
                           : sizeof(float) * tensor.rows * tensor.columns;
  }
  return bytes;
}

WeightLoader::WeightLoader(Backend& backend, const Checkpoint& checkpoint,
                           const ModelConfig& config)
    : backend_(backend), checkpoint_(checkpoint), config_(config) {}

std::vector<float> WeightLoader::values(const std::string& name) const {
  if (name.empty()) return {};
  std::vector<float> values = decode(checkpoint_.read(name));
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    fail("the tensor {} holds a value that is not a finite number: the file is corrupt", name);
  }
  return values;
}

std::vector<float> WeightLoader::frequencies() const {
  const Rotation& rotation = config_.rotation;
  const std::vector<float> divisors =
      rotation.divided ? values(Layout::kRotationDivisors) : std::vector(rotation.pairs, 1.0F);
  std::vector<float> frequencies(rotation.pairs);
  for (int i = 0; i < rotation.pairs; ++i) {
    if (divisors[i] <= 0) {
      fail("the tensor {} holds {}, but must be positive", Layout::kRotationDivisors, divisors[i]);
    }
    frequencies[i] = static_cast<float>(rotation.frequency(i) / divisors[i]);
  }
  return frequencies;
}

Norm WeightLoader::norm(const std::string& gain) const { return {values(gain), config_.epsilon}; }

std::shared_ptr<const TokenTable> WeightLoader::token_table(const std::string& name) const {
  return backend_.make_token_table(checkpoint_.read(name));
}

std::unique_ptr<Projection> WeightLoader::projection(const std::vector<std::string>& matrices,
                                                     const std::vector<std::string>& biases) const {
  std::vector<Tensor> parts;
  parts.reserve(matrices.size());
  for (const std::string& name : matrices) parts.push_back(checkpoint_.read(name));
  std::vector<float> bias;
  for (const std::string& name : biases) {
    std::ranges::copy(values(name), std::back_inserter(bias));
  }
  return backend_.make_projection(parts, bias);
}

std::unique_ptr<Attention> WeightLoader::attention(const LayerLayout& layer, KvFormat kv) const {
  return backend_.make_attention({.shape = config_.attention_with(kv),
                                  .query_norm = norm(layer.query_norm),
                                  .key_norm = norm(layer.key_norm),
                                  .frequencies = frequencies(),
                                  .rotation_gain = static_cast<float>(config_.rotation.gain)});
}

std::unique_ptr<GatedDelta> WeightLoader::gated_delta(const LayerLayout& layer) const {
  return backend_.make_gated_delta({.shape = config_.gated_delta,
                                    .conv = values(layer.conv),
                                    .decay = values(layer.decay),
                                    .decay_bias = values(layer.decay_bias),
                                    .norm = norm(layer.state_norm)});
}

std::unique_ptr<GatedProjection> WeightLoader::gate_and_up(const LayerLayout& layer) const {
  return backend_.make_gated_projection(checkpoint_.read(layer.gate), checkpoint_.read(layer.up));
}

std::unique_ptr<ResidualProjection> WeightLoader::residual(const std::string& matrix,
                                                           const std::string& next_norm) const {
  return backend_.make_residual_projection(checkpoint_.read(matrix), norm(next_norm));
}

Layer WeightLoader::layer(Mixer mixer, const LayerLayout& names, const std::string& next_norm,
                          KvFormat kv) const {
  Layer layer;
  layer.mixer_in = projection(names.mixer_in, names.biases);
  if (mixer == Mixer::kAttention) {
    layer.attention = attention(names, kv);
  } else {
    layer.gated_delta = gated_delta(names);
  }
  layer.mixer_out = residual(names.mixer_out, names.feed_forward_norm);
  layer.gate_and_up = gate_and_up(names);
  layer.down = residual(names.down, next_norm);
  return layer;
}

}  // namespace lockstep
