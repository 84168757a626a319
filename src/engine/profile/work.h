// What each op has to do in a step, from its specification alone.
#pragma once

#include <array>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "ops/backend.h"
#include "ops/experts.h"

namespace lockstep::profile {

// As much of a step as its work depends on.
struct StepSize {
  struct Part {
    int position = 0;
    int rows = 0;
    int kept = 0;  // of the rows, once the drafts are judged
    bool looks_ahead = false;
  };

  // After the sampler has run for the step.
  static StepSize of(const Step& step, std::span<const Verdict> verdicts);

  int rows() const;

  // The steps of ops/draft_steps.h. Every level of single() counts as the first.
  StepSize committed() const;
  StepSize block() const;
  StepSize single() const;

  std::vector<Part> lanes;
  int outputs = 0;
  int lookahead = 0;
};

// The bytes that an op cannot avoid moving: weights as the file stores them, state, keys and
// values, and its inputs and outputs once each. A multiply and an add are two operations.
struct Work {
  double bytes = 0;
  double flops = 0;
};

// The share of the routed experts that so many rows read. Only the device knows, so this is the
// mean for rows that choose evenly and independently. Real rows are more alike, and read fewer.
double share_read(const ExpertsShape& experts, double rows);

enum class Phase { kModel, kCommit, kDraft };

constexpr const char* phase_name(Phase phase) {
  return std::array{"model", "commit", "draft"}[static_cast<size_t>(phase)];
}

// One way to call one op.
struct Site {
  std::string op;
  std::string shape;
  std::function<Work(const StepSize&)> work;  // empty where it is too little to count
  std::string route;
  // Only of DraftSteps: the step that later ops run for, and its phase.
  StepSize (StepSize::*derive)() const = nullptr;
  Phase phase = Phase::kModel;
};

// Where there are several, they are in the order of the op's methods.
using Sites = std::vector<Site>;

Sites projection_sites(std::span<const Tensor> parts);
Sites gated_projection_sites(const TensorInfo& gate, const TensorInfo& up);
Sites residual_projection_sites(const TensorInfo& weights);
Sites embedding_sites(const TensorInfo& table);
Sites head_sites(const TensorInfo& table);
Sites attention_sites(const AttentionShape& shape);
Sites gated_delta_sites(const GatedDeltaShape& shape);
Sites experts_sites(const ExpertsSpec& spec);
Sites hyper_connection_sites(const HyperConnectionSpec& spec);
Sites ngram_lookup_sites(const NgramLookupSpec& spec);
Sites ngram_injection_sites(const NgramInjectionSpec& spec);
// The sampler's and the selector's.
Sites logit_sites(const char* op, int logits);
// store(), and then run() for each layer.
Sites block_attention_sites(const BlockAttentionSpec& spec);
Sites block_convolution_sites(const BlockConvolutionShape& shape);
Sites draft_steps_sites();

}  // namespace lockstep::profile
