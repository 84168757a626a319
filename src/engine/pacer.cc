#include "engine/pacer.h"

#include <algorithm>
#include <ranges>

namespace lockstep {
namespace {

// The products that a row takes for each key that it sees, over those that it takes with weights.
double work_per_key(const ModelConfig& config) {
  const auto of_layers = [&](Mixer mixer, const auto& shape) {
    return 1.0 * config.count(mixer) * config.width *
           (shape.input_width() + shape.output_width() + 3 * config.hidden_per_row());
  };
  return 2.0 * config.count(Mixer::kAttention) * config.attention.output_width() /
         (of_layers(Mixer::kAttention, config.attention) +
          of_layers(Mixer::kGatedDelta, config.gated_delta));
}

}  // namespace

Pacer::Pacer(const ModelConfig& config, double seconds)
    : seconds_(seconds), work_per_key_(work_per_key(config)) {
  if (seconds > 0) allowance_ = kPageTokens;
  if (const IndexerShape& indexer = config.attention.indexer; indexer.heads > 0) {
    most_keys_ = kIndexBlock * indexer.blocks;
  }
}

double Pacer::work(int position, int rows) const {
  return rows * (1 + work_per_key_ * std::min(position + 0.5 * rows, most_keys_));
}

int Pacer::rows_within(double allowance, int position, int rows) const {
  const auto counts = std::views::iota(1, rows + 1);
  const auto fits = [&](int count) { return work(position, count) <= allowance; };
  return static_cast<int>(std::ranges::partition_point(counts, fits) - counts.begin());
}

// A step's fixed costs count as if they grew with its work, so a small step errs on the safe side,
// and the next few close in from below.
void Pacer::note_step(const Step& step, double seconds) {
  double done = 0;
  for (const Lane& lane : step.lanes) done += lane.replying ? 0 : work(lane.position, lane.rows);
  if (seconds_ == 0 || done == 0) return;
  const double implied = done * seconds_ / seconds;
  allowance_ = seconds > seconds_ ? implied : std::max(allowance_, implied);
}

}  // namespace lockstep
