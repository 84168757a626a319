// A deterministic automaton over bytes: the form in which strings and numbers enter a grammar.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

namespace lockstep::grammar {

inline constexpr int kUnbounded = std::numeric_limits<int>::max();

// State 0 is the start, and every state can reach one that accepts. With no states it accepts
// nothing.
struct Machine {
  struct Edge {
    uint8_t first = 0;
    uint8_t last = 0;
    bool counts = false;  // it begins a character
    int target = 0;

    bool operator==(const Edge&) const = default;
  };
  struct State {
    std::vector<Edge> edges;  // in order, and apart
    bool accepts = false;

    bool operator==(const State&) const = default;
  };

  std::vector<State> states;
  // The counting edges of an accepted path. A matcher takes no byte after which they cannot be met.
  int least = 0;
  int most = kUnbounded;

  bool operator==(const Machine&) const = default;
};

}  // namespace lockstep::grammar
