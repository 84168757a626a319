#include "cli/bench_traffic.h"

#include <algorithm>
#include <cmath>

#include "engine/profile/work.h"
#include "models/layout.h"

namespace lockstep::cli {

Traffic::Traffic(const Checkpoint& checkpoint, const Device& device, KvFormat kv)
    : footprint_(Model::footprint(checkpoint, device, kv, 0)) {
  const ModelConfig config = read_config(checkpoint);
  experts_ = config.experts;
  const Layout layout = layout_of(config);
  const auto bytes_of = [&](const std::string& name) {
    return name.empty() ? 0 : checkpoint.tensors().at(name).size_bytes();
  };
  for (const Layout::Entry& tensor : layout.tensors) {
    if (tensor.name != Layout::kTable || config.tied) weights_ += bytes_of(tensor.name);
  }
  for (const LayerLayout& layer : layout.layers) {
    const ExpertsLayout& experts = layer.experts;
    routed_ += bytes_of(experts.gate) + bytes_of(experts.up) + bytes_of(experts.down);
  }
}

size_t Traffic::per_step(const Sample& sample) const {
  const double state = 2 * sample.lanes * static_cast<double>(footprint_.per_slot);
  const double kv = sample.positions * static_cast<double>(footprint_.per_page) / kPageTokens;
  const double rows = std::max(sample.tokens, sample.lanes + sample.drafted) / sample.steps;
  const double routed = routed_ > 0 ? routed_ * profile::share_read(experts_, rows) : 0;
  return weights_ - routed_ + std::llround(routed + (state + kv) / sample.steps);
}

}  // namespace lockstep::cli
