#include "models/weights.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/error.h"
#include "formats/codec.h"

namespace lockstep {

size_t weight_bytes(const Checkpoint& checkpoint, const Layout& layout, const Device& device) {
  std::map<std::string_view, TensorInfo> kept;  // in the shape that a back end gives them
  size_t bytes = 0;
  for (const Layout::Entry& tensor : layout.tensors) {
    if (tensor.packed) {
      kept[tensor.name] = checkpoint.tensors().at(tensor.name);
    } else {
      bytes += sizeof(float) * tensor.rows * tensor.columns;
    }
  }
  for (const LayerLayout& layer : layout.layers) {
    if (layer.experts.down.empty()) continue;
    const int width = static_cast<int>(kept[layer.down].rows);
    for (TensorInfo* down : {&kept[layer.down], &kept[layer.experts.down]}) {
      *down = paired_rows(*down, width);
    }
  }
  for (const auto& [name, matrix] : kept) bytes += device.weight_bytes(matrix);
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
                                  .rotation_gain = static_cast<float>(config_.rotation.gain),
                                  .index_query_norm = norm(layer.index_query_norm),
                                  .index_key_norm = norm(layer.index_key_norm)});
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

Mixing WeightLoader::mixing(Mixer mixer, const LayerLayout& names, KvFormat kv) const {
  return {.in = projection(names.mixer_in, names.biases),
          .attention = mixer == Mixer::kAttention ? attention(names, kv) : nullptr,
          .gated_delta = mixer == Mixer::kGatedDelta ? gated_delta(names) : nullptr};
}

Tensor WeightLoader::unrotated(const std::string& name) const {
  Tensor tensor = checkpoint_.read(name);
  if (const TypeTraits& type = traits(tensor.type); type.rotated) {
    fail("the tensor {} cannot have the rotated type {}", name, type.name);
  }
  return tensor;
}

std::unique_ptr<Experts> WeightLoader::experts(const LayerLayout& names,
                                               const std::string& next_norm) const {
  const ExpertsLayout& routed = names.experts;
  return backend_.make_experts(
      {.shape = config_.experts,
       .router = values(routed.router),
       .shared_gate = values(routed.shared_gate),
       .routed = {unrotated(routed.gate), unrotated(routed.up), unrotated(routed.down)},
       .shared = {unrotated(names.gate), unrotated(names.up), unrotated(names.down)},
       .norm = norm(next_norm)});
}

std::unique_ptr<HyperConnection> WeightLoader::connection(const ConnectionLayout& names) const {
  HyperConnectionSpec spec{.shape = config_.streams,
                           .norm = norm(names.norm),
                           .down = unrotated(names.down),
                           .up = unrotated(names.up)};
  if (!names.inject.empty()) spec.inject = unrotated(names.inject);
  return backend_.make_hyper_connection(spec);
}

std::unique_ptr<NgramLookup> WeightLoader::ngram_lookup(const Ngrams& ngrams) const {
  NgramLookupSpec spec = ngrams.lookup;
  for (const std::string& part : ngrams.table) spec.table.push_back(unrotated(part));
  return backend_.make_ngram_lookup(spec);
}

std::unique_ptr<NgramInjection> WeightLoader::ngram_injection(const Ngrams& ngrams,
                                                              const NgramLayout& names) const {
  return backend_.make_ngram_injection({.shape = ngrams.lookup.shape,
                                        .streams = config_.streams,
                                        .key_norm = norm(names.key_norm),
                                        .query_norm = norm(names.query_norm),
                                        .conv_norm = norm(names.conv_norm),
                                        .conv = values(names.conv)});
}

Layer WeightLoader::layer(Mixer mixer, const LayerLayout& names, const std::string& next_norm,
                          KvFormat kv) const {
  Layer layer{.mixer = mixing(mixer, names, kv),
              .mixer_out = residual(names.mixer_out, names.feed_forward_norm)};
  if (config_.experts.count > 0) {
    layer.experts = experts(names, next_norm);
  } else {
    layer.gate_and_up = gate_and_up(names);
    layer.down = residual(names.down, next_norm);
  }
  return layer;
}

}  // namespace lockstep
