// Hands what a step drew to the sequences and their listeners.
#pragma once

#include <exception>
#include <optional>
#include <span>
#include <string_view>

#include "engine/cache/prefix_cache.h"
#include "engine/masker.h"
#include "engine/sequence.h"
#include "engine/speculation/speculator.h"
#include "engine/stats.h"

namespace lockstep {

void mark_failed(Sequence& sequence, std::string_view cause);

// Does work for one sequence, whose failure is then that sequence's alone.
void isolate(Sequence& sequence, const auto& work) {
  if (sequence.finish == Finish::kFailed) return;
  try {
    work();
  } catch (const std::exception& error) {
    mark_failed(sequence, error.what());
  }
}

// A listener's last calls. What it throws is logged.
void announce_finish(const Sequence& sequence, Finish reason);

struct Delivery {
  // Moves each sequence of the step on, and gives a finish to those that have ended.
  void deliver(const Step& step, std::span<Sequence> running) const;

  const Sampler& sampler;
  Masker& masker;
  std::optional<Speculator>& speculator;
  std::optional<cache::PrefixCache>& cache;
  EngineStats& totals;
  int context;

 private:
  // Its outputs are those from `first` to before `end`.
  void deliver_chunk(Sequence& sequence, int rows, int first, int end) const;
  // Each of the lane's rows has an output, from `first` on.
  void deliver_round(Sequence& sequence, RowSet accepted, int first) const;
  // The draws of the root and of the accepted rows, until the reply ends. Returns their number.
  int deliver_path(Sequence& sequence, RowSet accepted, int first) const;
};

}  // namespace lockstep
