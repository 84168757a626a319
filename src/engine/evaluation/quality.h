// How well a model predicts a text, and how far its predictions lie from a reference's.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string_view>

#include "engine/evaluation/statistics.h"
#include "engine/evaluation/windows.h"

namespace lockstep {

struct Divergence {
  Estimate reference_perplexity;
  Estimate perplexity_ratio;  // the model's over the reference's, paired token by token
  // Of KL(reference || model) at each scored token, in nats.
  Estimate mean;
  Estimate p99;
  Estimate agreement;  // the share of tokens at which both find the same one likeliest
};

struct Quality {
  Estimate perplexity;
  std::optional<Divergence> divergence;
};

struct QualityOptions {
  int threads = 0;  // zero is every core
  // Is told how many of its rows "model" or "reference" has read: none, just before it loads.
  std::function<void(std::string_view side, size_t done, size_t total)> on_progress;
};

// What a comparison keeps in a temporary file for each scored token.
size_t kept_bytes_per_token(const Checkpoint& reference);

// The reference, if there is one, has the model's vocabulary. It is loaded, run and freed before
// the model is loaded. The result is the same on any number of threads.
Quality measure_quality(const Windows& windows, const PlannedModel& model,
                        const std::optional<PlannedModel>& reference,
                        const QualityOptions& options);

}  // namespace lockstep
