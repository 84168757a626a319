// For benchmarks whose pass calls one op of many layers.
#pragma once

#include <benchmark/benchmark.h>

#include <chrono>

#include "ops/backend.h"

namespace lockstep {

// Each lane goes on after its first page. One that replies accepts half its last drafts.
inline Step equal_lanes(int lanes, int rows, bool replying, std::span<const int32_t> pages) {
  Step step;
  for (int slot = 0; slot < lanes; ++slot) {
    step.lanes.push_back({.slot = slot,
                          .position = kPageTokens,
                          .first_row = step.rows(),
                          .rows = rows,
                          .pages = pages,
                          .replying = replying,
                          .accepted = replying ? Tree{}.path(rows / 2) : 0});
    for (int row = 0; replying && row < rows; ++row) {
      step.outputs.push_back({step.rows() + row, slot, kPageTokens + row + 1});
    }
    step.tokens.resize(step.rows() + rows);
  }
  return step;
}

// The counter `each` is the time of one layer.
inline void time_passes(benchmark::State& state, Program& program, const Step& step, int layers) {
  const auto warm = std::chrono::steady_clock::now() + std::chrono::milliseconds(200);
  while (std::chrono::steady_clock::now() < warm) program.run(step);
  while (state.KeepRunning()) program.run(step);
  state.counters["each"] = benchmark::Counter(
      layers, benchmark::Counter::kIsIterationInvariantRate | benchmark::Counter::kInvert);
}

}  // namespace lockstep
