// Synthetic sequences on an engine, timed step by step.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "engine/engine.h"

namespace lockstep::cli {

// The same whatever the number of lanes, and unlike every other lane's at each position.
std::vector<Token> synthetic_prompt(int lane, int tokens, int vocabulary);

// A scope of the cache that no request of this process has had.
std::string fresh_scope();

// Totals over the timed steps.
struct Sample {
  double seconds = 0;
  double tokens = 0;
  double steps = 0;
  double launches = 0;
  double lanes = 0;      // that ran in each step
  double positions = 0;  // that those lanes held after it
  double drafted = 0;
  PhaseSeconds phases;

  double tokens_per_second() const { return tokens / seconds; }
};

// Lanes that start together on an idle engine and decode greedily. No cache holds their prompts.
class Workload {
 public:
  // Of `request`, only the guide and its stop tokens count.
  Workload(Engine& engine, int lanes, int prompt_tokens, int max_tokens, Request request);
  // Leaves the engine idle.
  ~Workload();
  Workload(const Workload&) = delete;
  Workload& operator=(const Workload&) = delete;

  // Reads the prompts, and times what lies past `depth` in each. A step that crosses that depth
  // counts by the share of its rows that are past it.
  Sample prefill(int depth);
  // After prefill(), times steps in which every lane decodes, until one has `tokens` more.
  Sample decode(int tokens);
  // Steps, untimed, until every reply has `tokens`: with drafts, some lanes lag.
  void reach(int tokens);

  // Of the first `tokens` of the replies of the first `lanes`.
  std::string digest(int lanes, int tokens) const;

 private:
  class Sequence;

  // Runs a step, and adds it to the sample by the share of its rows that are past `depth`.
  void step(int depth, Sample& sample);

  Engine& engine_;
  std::vector<std::shared_ptr<Sequence>> sequences_;
};

}  // namespace lockstep::cli
