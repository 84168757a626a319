// Runs a machine as a matcher does.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string_view>

#include "grammar/counted_machine.h"

namespace lockstep::grammar {

enum class Verdict { kRefused, kUnfinished, kAccepted };

inline Verdict run(const Machine& plain, std::string_view bytes) {
  const CountedMachine machine(plain);
  if (machine.empty()) return Verdict::kRefused;
  std::optional<CountedMachine::Position> at = CountedMachine::Position{};
  for (const uint8_t byte : bytes) {
    const auto& edges = machine.edges(at->state);
    const auto edge = std::ranges::lower_bound(edges, byte, {}, &Machine::Edge::last);
    at = edge != edges.end() && edge->first <= byte ? machine.follow(*at, *edge) : std::nullopt;
    if (!at) return Verdict::kRefused;
  }
  return machine.accepts(*at) ? Verdict::kAccepted : Verdict::kUnfinished;
}

}  // namespace lockstep::grammar
